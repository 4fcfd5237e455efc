"""Shows whole tensors to the script's forward hooks on the layers inside a split block."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from shardwright._compat.modules import FORWARD_HOOK_TABLES
from shardwright.nested import is_dtensor, map_tensors, tensors_in
from shardwright.transforms.context_parallel.collectives import Partition
from shardwright.transforms.context_parallel.split_tensor import SplitTensor, as_whole, own_part

Mark = Callable[[torch.Tensor], torch.Tensor]
_PLUMBING = ("shardwright", "torch", "transformers")  # whose hooks are part of a layer, and run on the rank's tokens


@contextmanager
def hooks_seeing_whole(block: nn.Module, enter: Mark, batch: torch.Size, tokens: Partition) -> Iterator[None]:
    """`batch` is the dimensions of the block's hidden states that come before the tokens."""
    replaced = []
    for layer in block.modules():
        for name in FORWARD_HOOK_TABLES if layer is not block else ():
            table = vars(layer)[name]
            for key, hook in list(table.items()):
                if _package_of(hook) not in _PLUMBING:
                    table[key] = _WholeHook(hook, name == FORWARD_HOOK_TABLES[0], enter, batch, tokens)
                    replaced.append((table, key, hook))
    try:
        yield
    finally:
        for table, key, hook in replaced:
            if key in table:  # a hook may remove itself
                table[key] = hook


def _package_of(hook: Any) -> str:
    while isinstance(hook, partial):
        hook = hook.func
    return (getattr(hook, "__module__", None) or "").partition(".")[0]


@dataclass(frozen=True, eq=False)
class _WholeHook:
    hook: Callable[..., Any]
    is_before: bool  # the layer's forward
    enter: Mark  # for the tokens that go back into the block
    batch: torch.Size
    tokens: Partition

    @torch.compiler.disable
    def __call__(self, layer: nn.Module, *given: Any) -> Any:
        firsts = [each for value in (given[0], given[-1]) for each in tensors_in(value)[:1]]
        if not firsts or any(self.token_dim(each, self.tokens.sizes) is None for each in firsts):
            return self.hook(layer, *given)  # as on an expert, which gets some of the tokens
        shown: dict[int, torch.Tensor] = {}
        wholes = map_tensors(given, partial(self.whole, shown))
        result = self.hook(layer, *wholes)
        if result is None:  # The model goes on from what the hook saw, and may have edited or given a gradient hook.
            result = wholes if self.is_before and len(wholes) == 2 else wholes[-1]
        untouched = {id(each) for each in tensors_in(given)}
        parts: dict[int, torch.Tensor] = {}
        dims = {each.shape: each.token_dim for each in shown.values() if isinstance(each, SplitTensor)}
        return map_tensors(result, lambda each: each if id(each) in untouched else self.part(parts, dims, each))

    def whole(self, shown: dict[int, torch.Tensor], part: torch.Tensor) -> torch.Tensor:
        if id(part) not in shown:
            dim = self.token_dim(part, self.tokens.sizes)
            is_part = dim is not None and part.shape[dim] == self.tokens.own_size
            shown[id(part)] = as_whole(part, self.tokens, dim) if dim is not None and is_part else part
        return shown[id(part)]

    def part(self, parts: dict[int, torch.Tensor], dims: dict[torch.Size, int], whole: torch.Tensor) -> torch.Tensor:
        if id(whole) not in parts:
            dim = dims.get(whole.shape, self.token_dim(whole, [self.tokens.length]))
            parts[id(whole)] = whole if dim is None else self.enter(own_part(whole, self.tokens, dim))
        return parts[id(whole)]

    def token_dim(self, tensor: torch.Tensor, lengths: list[int]) -> int | None:
        """Returns the one dimension between the batch and the features that has such a length. All ranks agree."""
        if is_dtensor(tensor) or tensor.dim() < 3:
            return None
        if any(size not in (1, rows) for size, rows in zip(tensor.shape, self.batch, strict=False)):
            return None
        dims = [dim for dim in range(len(self.batch), tensor.dim() - 1) if tensor.shape[dim] in lengths]
        if len(dims) > 1 and tensor.dim() == 3:  # the tokens come first, and there are as many rows
            return dims[0]
        is_over_pairs = tensor.dim() > 3 and tensor.shape[-2:] == (self.tokens.length, self.tokens.length)
        return dims[0] if len(dims) == 1 and not is_over_pairs else None
