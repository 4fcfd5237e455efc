"""Runs a block on this rank's tokens. Outside its forward, and so in its hooks, tensors have their whole shape."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from shardwright._compat.attention import is_cache
from shardwright._compat.module_calls import CALL
from shardwright._compat.tensors import version_of
from shardwright.errors import ShardwrightError
from shardwright.log import warn
from shardwright.transforms.containers import Container, arguments_of, containers_in
from shardwright.transforms.context_parallel.attention import Region, entered
from shardwright.transforms.context_parallel.by_products import (
    caching_whole,
    collecting_whole,
    is_empty,
    wants_attention_weights,
)
from shardwright.transforms.context_parallel.collectives import Partition, Ranks, share
from shardwright.transforms.context_parallel.escapes import entering, leaving
from shardwright.transforms.context_parallel.hooks import LateHooks
from shardwright.transforms.context_parallel.layout import Layout, Slot, TokenDim, inputs_of, map_inputs, map_outputs
from shardwright.transforms.context_parallel.split_tensor import SplitTensor, as_whole, joined, own_part
from shardwright.transforms.context_parallel.streams import own_stream
from shardwright.transforms.override import Override

_FEWEST_TOKENS = 2  # of a rank. One could not be told from a dimension that is broadcast.


class Splitting:
    """The state that one model's blocks share."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks: Ranks | None = ranks  # None while the model runs whole, and in a copy of it
        self.has_split = False  # a block has run on a part of the sequence since a chunked loss cleared this
        self.has_warned = False
        # These two last for one call of the module that runs the blocks.
        self.empty_caches: list[Any] | None = None
        self.copies: dict[Hashable, tuple[torch.Tensor, torch.Tensor]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "ranks": None, "empty_caches": None, "copies": None}

    @contextmanager
    def paused(self) -> Iterator[None]:
        ranks, self.ranks = self.ranks, None
        try:
            yield
        finally:
            self.ranks = ranks

    def divide(self, count: int) -> Partition | None:
        """Returns the ranks' shares of a chunked loss's rows, unless the blocks have run whole."""
        if self.ranks is None or not self.has_split or count < self.ranks.size:
            return None
        return Partition(self.ranks, count)

    def began_empty(self, cache: Any) -> bool:
        """Whether the cache holds nothing but what the earlier blocks of this call have added."""
        if any(cache is each for each in self.empty_caches or ()):
            return True
        if not is_empty(cache):
            return False
        if self.empty_caches is not None:
            self.empty_caches.append(cache)
        return True

    def part_of(self, tensor: torch.Tensor, tokens: Partition, where: TokenDim) -> torch.Tensor:
        """Returns this rank's tokens of an input. All blocks get one copy of a table, since each keeps it."""
        if self.copies is None or tensor.requires_grad or isinstance(tensor, SplitTensor):
            return _part_of(tensor, tokens, where)
        key = (id(tensor), version_of(tensor), where)
        if key not in self.copies:
            self.copies[key] = (tensor, _part_of(tensor, tokens, where))
        return self.copies[key][1]


def _part_of(tensor: torch.Tensor, tokens: Partition, where: TokenDim) -> torch.Tensor:
    if not where.is_flat:
        return own_part(tensor, tokens, where.dim)
    return own_part(tensor.unflatten(where.dim, (-1, tokens.length)), tokens, where.dim).flatten(
        where.dim - 1, where.dim
    )


def _whole_of(part: torch.Tensor, tokens: Partition, where: TokenDim) -> torch.Tensor:
    if not where.is_flat:
        return as_whole(part, tokens, where.dim)
    return tokens.join(part.unflatten(where.dim, (-1, tokens.own_size)), where.dim).flatten(where.dim - 1, where.dim)


def _may_be_states(tensor: torch.Tensor) -> bool:
    """Whether it is no mask, and so may hold earlier keys and values, or a vector for each token."""
    return tensor.is_floating_point() and tensor.dim() > 2 and tensor.shape[-2] not in (1, tensor.shape[-1])


def split_block(block: nn.Module, layout: Layout, splitting: Splitting) -> None:
    _BlockCall(block, _BlockForward(block, layout, splitting))


@dataclass(frozen=True, kw_only=True)
class _SplitCall:
    tokens: Partition
    contexts: ExitStack
    sources: dict[int, tuple[torch.Tensor, torch.Tensor]]  # a further input as given and as it came, by the first's id
    containers: dict[int | str, Container]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _BlockForward(Override):
    def __init__(self, block: nn.Module, layout: Layout, splitting: Splitting) -> None:
        super().__init__(block, "forward")
        self.layout, self.splitting = layout, splitting
        self.enter = partial(entering, block, type(block).__name__)  # before an engine renames the class
        self.late_hooks = LateHooks(block)
        self.is_called = False  # through `_BlockCall`

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_called and self.splitting.ranks is not None:
            return self.run(args, kwargs)
        return self.__wrapped__(*args, **kwargs)

    @torch.compiler.disable(recursive=False)  # so that a compiled model still compiles the block's own forward
    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs, call = self.begin(args, kwargs)
        if call is None:
            return self.__wrapped__(*args, **kwargs)
        try:
            output = self.__wrapped__(*args, **kwargs)
        except BaseException as error:
            torch.compiler.disable(call.contexts.__exit__)(type(error), error, None)
            raise
        return self.end(call, output)

    @torch.compiler.disable
    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any, _SplitCall | None]:
        inputs = inputs_of(self.module, args, kwargs)
        caches = [each for each in (*args, *kwargs.values()) if is_cache(each)]
        if (tokens := self.tokens_to_split(inputs, caches)) is None:
            return joined(args), joined(kwargs), None
        self.splitting.has_split = True
        given = {slot: self.split_input(slot, tensor, tokens) for slot, tensor in inputs.items()}
        came = arguments_of(args, kwargs)
        args, kwargs = map_inputs(self.module, args, kwargs, lambda slot, _: given[slot])
        hidden = inputs[self.layout.hidden]
        indices = [
            (given[slot], tensor, where.dim)
            for slot, tensor in inputs.items()
            if (where := self.layout.inputs.get(slot)) and given[slot] is not tensor and not tensor.is_floating_point()
        ]
        region = Region(
            tokens=tokens,
            indices=indices,
            returns_weights=wants_attention_weights(kwargs),
            masks=[each for each in given.values() if each.shape[-2:] == (tokens.length, tokens.length)],
            copies={} if self.splitting.copies is None else self.splitting.copies,
            hooks=self.late_hooks.watched,
        )
        sources = {id(given[slot]): (given[slot], each) for slot, each in inputs.items() if slot != self.layout.hidden}
        with ExitStack() as stack:
            for cache in caches:
                stack.enter_context(caching_whole(cache, tokens))
            stack.enter_context(collecting_whole(hidden.shape[: self.hidden_dim], tokens))
            stack.enter_context(own_stream(self.module, hidden.device, tokens.ranks.rank))
            stack.enter_context(entered(region))
            call = _SplitCall(
                tokens=tokens,
                contexts=stack.pop_all(),
                sources=sources,
                containers=containers_in(came, arguments_of(args, kwargs)),
                args=args,
                kwargs=kwargs,
            )
        return args, kwargs, call

    @torch.compiler.disable
    def end(self, call: _SplitCall, output: Any) -> Any:
        call.contexts.close()
        if filled := {key: each for key, each in call.containers.items() if each.has_changed()}:
            wholes = arguments_of(*map_inputs(self.module, call.args, call.kwargs, partial(self.whole_entry, call)))
            for key, container in filled.items():
                container.hand_back(wholes[key])
        return map_outputs(output, partial(self.whole_output, call))

    @property
    def hidden_dim(self) -> int:
        where = self.layout.inputs[self.layout.hidden]
        assert where is not None
        return where.dim

    def tokens_to_split(self, inputs: dict[Slot, torch.Tensor], caches: list[Any]) -> Partition | None:
        """Returns None for a call that goes on from earlier tokens, or has too few. All ranks then run it whole."""
        hidden, ranks = inputs.get(self.layout.hidden), self.splitting.ranks
        assert ranks is not None
        if hidden is None or hidden.is_nested or hidden.shape[self.hidden_dim] < _FEWEST_TOKENS * ranks.size:
            return None
        for slot, tensor in inputs.items():
            if slot not in self.layout.inputs and _may_be_states(tensor):
                self.warn_of_whole_call(slot)
                return None
        if not all(self.splitting.began_empty(cache) for cache in caches):
            return None
        return Partition(ranks, hidden.shape[self.hidden_dim])

    def warn_of_whole_call(self, slot: Slot) -> None:
        if torch.is_grad_enabled() and not self.splitting.has_warned:
            self.splitting.has_warned = True
            warn(
                f"{type(self.module).__name__} is given `{slot[0]}`, which it was not when prepare() ran it, so each "
                "rank runs it on all tokens in spite of context_parallel. Give prepare() such a batch as example=."
            )

    def split_input(self, slot: Slot, tensor: torch.Tensor, tokens: Partition) -> torch.Tensor:
        where = self.layout.inputs.get(slot)
        if where is not None and slot == self.layout.hidden:
            return self.enter(own_part(tensor, tokens, where.dim))
        if where is not None and tensor.dim() >= -where.dim:
            size = tensor.shape[where.dim]
            if size == tokens.length or (where.is_flat and size % tokens.length == 0):
                return self.splitting.part_of(tensor, tokens, where)
        return share(joined(tensor), tokens.ranks)

    def whole_entry(self, call: _SplitCall, slot: Slot, tensor: torch.Tensor) -> torch.Tensor:
        """Returns what a block has left in an argument. The layout has it, since it was observed after the call."""
        if id(tensor) in call.sources:
            return call.sources[id(tensor)][1]
        where = self.layout.inputs.get(slot)
        if where is None or tensor.dim() < -where.dim or isinstance(tensor, SplitTensor):
            return tensor
        is_part = where.is_flat or tensor.shape[where.dim] == call.tokens.own_size
        return _whole_of(tensor, call.tokens, where) if is_part else tensor

    def whole_output(self, call: _SplitCall, slot: Slot, output: torch.Tensor) -> torch.Tensor:
        tokens = call.tokens
        if id(output) in call.sources:  # an input that is only passed on, such as a bias
            return call.sources[id(output)][1]
        if where := self.layout.outputs.get(slot):
            return _whole_of(output, tokens, where)
        if slot in self.layout.outputs or output.shape[-2:] == (tokens.length, tokens.length):
            return leaving(output)
        raise ShardwrightError(
            f"{type(self.module).__name__} returns a tensor, at position {slot[0]}, that it did not return when "
            "prepare() ran it, so context_parallel cannot tell how to join it.",
            "Have the block always return it, or make this call inside sw.unsharded(model).",
        )


class _BlockCall(Override):
    """The call of the same block. `unsharded` takes it away, and the block then runs whole."""

    def __init__(self, block: nn.Module, forward: _BlockForward) -> None:
        super().__init__(block, CALL)
        self.forward = forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.forward.is_called = True
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            self.forward.is_called = False


class Holder(Override):
    """The forward of the module that runs the blocks. Its outputs are plain tensors, which one rank may read alone."""

    def __init__(self, module: nn.Module, splitting: Splitting) -> None:
        super().__init__(module, "forward")
        self.splitting = splitting

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        splitting = self.splitting
        if splitting.ranks is None or splitting.copies is not None:
            return self.__wrapped__(*args, **kwargs)
        splitting.copies, splitting.empty_caches = {}, []
        try:
            output = self.__wrapped__(*args, **kwargs)
        finally:
            splitting.copies = splitting.empty_caches = None
        return _joined_outside_compiler(output)


_joined_outside_compiler: Callable[[Any], Any] = torch.compiler.disable(joined)
