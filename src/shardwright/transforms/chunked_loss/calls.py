"""Makes a model's heads return `LazyLogits` for the length of each call that is given labels."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from shardwright._compat.module_calls import CALL
from shardwright._compat.subclasses import name_of
from shardwright.errors import ShardwrightError, listing
from shardwright.log import warn
from shardwright.paths import display_path
from shardwright.planning.doubles.copies import is_quantized
from shardwright.transforms.chunked_loss.absent import Operands, unchunkable
from shardwright.transforms.chunked_loss.chunks import Splitting
from shardwright.transforms.chunked_loss.lazy import LazyLogits, Recording, project
from shardwright.transforms.chunked_loss.record import Leaf, leaves_of, operation, with_tensors
from shardwright.transforms.chunked_loss.sites import (
    CHUNKING,
    Sites,
    label_positions,
    labels_in,
    layers_of,
    require_frozen_if_quantized,
)
from shardwright.transforms.override import Override

_FUSED_BY_TRL = "fused_lm_head"  # with this argument, the forward that TRL gives a model chunks the loss by itself


class Chunking:
    """The state that one model's entries and heads share."""

    splitting: Splitting | None = None  # under context parallelism

    def __init__(self, sites: Sites) -> None:
        self.sites = sites
        self.enabled = True
        self.recording: Recording | None = None  # of the running call
        self.proof: Callable[..., Any] | None = None  # one that waits for a batch
        self.may_warn = True

    def watch_layers(self) -> None:
        """An adapter may have been added to a head since the last call."""
        for head in self.sites.heads.values():
            for layer in layers_of(head):
                if not isinstance(vars(layer).get(CALL), _LayerCall):
                    _LayerCall(layer, _LayerForward(layer, self))

    def refusal(self, cause: str, fix: str = "") -> ShardwrightError:
        return unchunkable(self.sites.name, cause.format(listing(map(display_path, self.sites.heads))), fix)


def install(sites: Sites) -> Chunking:
    """Returns the model's state, which it has already if it was normalized before."""
    earlier = (vars(entry)[CHUNKING] for entry in sites.entries if CHUNKING in vars(entry))
    chunking: Chunking = next(earlier, None) or Chunking(sites)
    chunking.sites = sites
    for entry in sites.entries:
        if CHUNKING not in vars(entry):
            vars(entry)[CHUNKING] = chunking
            _Entry(entry, chunking)
    chunking.watch_layers()
    return chunking


class _Entry(Override):
    """The forward of a module that takes labels. The outermost one that is given any begins a recording."""

    def __init__(self, module: nn.Module, chunking: Chunking) -> None:
        super().__init__(module, "forward")
        self.chunking, self.positions = chunking, label_positions(type(module).forward)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        recording = self.begin(args, kwargs)
        if recording is None:
            return self.__wrapped__(*args, **kwargs)
        try:
            output = self.__wrapped__(*args, **kwargs)
            self.require_chunked(recording)
        finally:
            self.end(recording)
        return output

    @torch.compiler.disable
    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Recording | None:
        chunking = self.chunking
        if chunking.recording is not None or not chunking.enabled or kwargs.get(_FUSED_BY_TRL):
            return None
        labels = labels_in(self.positions, args, kwargs)
        if labels is None:
            is_innermost = self.module is chunking.sites.entries[-1]
            if chunking.may_warn and is_innermost and self.module.training and torch.is_grad_enabled():
                chunking.may_warn = False
                warn(
                    f"{chunking.sites.name} is trained without labels, so it builds whole logits in spite of "
                    "chunked_loss=True. Pass labels to the model, and use the loss that it returns."
                )
            return None
        if chunking.proof is not None:
            chunking.proof(chunking.sites.entries.index(self.module), args, kwargs)
        chunking.proof, chunking.may_warn = None, False
        chunking.watch_layers()
        chunking.recording = Recording(chunking.sites.name, chunking.splitting)
        if chunking.splitting:
            chunking.splitting.has_split = False
        return chunking.recording

    @torch.compiler.disable
    def require_chunked(self, recording: Recording) -> None:
        if not recording.logits:
            raise self.chunking.refusal("it was given labels, and did not call its head, {}", "Call that layer")
        if not recording.is_consumed:
            cause = "it was given labels, and no cross-entropy took the output of its head, {}"
            raise self.chunking.refusal(cause, "Call F.cross_entropy inside the forward")

    @torch.compiler.disable
    def end(self, recording: Recording) -> None:
        self.chunking.recording = None
        recording.end()


class _LazyLinear(TorchFunctionMode):
    """Lets a layer run its own forward, which may cast or normalize its weight, up to the product."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if name_of(function) != "linear":
            return function(*args, **(kwargs or {}))
        given = {**dict(zip(("input", "weight", "bias"), args, strict=False)), **(kwargs or {})}
        if isinstance(given["input"], LazyLogits):
            raise given["input"].refusal("linear")
        return project(self.recording, given["input"], given["weight"], given.get("bias"))


class _LayerForward(Override):
    """The forward of one of a head's layers. It runs inside the layer's hooks, and gives them `Operands`."""

    def __init__(self, layer: nn.Module, chunking: Chunking) -> None:
        super().__init__(layer, "forward")
        self.chunking, self.is_quantized = chunking, is_quantized(layer)
        self.is_called = False  # through the module, so that `_LayerCall` will take the result
        self.logits: LazyLogits | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.chunking.recording is None:
            return self.__wrapped__(*args, **kwargs)
        return self.defer(*args, **kwargs)

    @torch.compiler.disable
    def defer(self, *args: Any, **kwargs: Any) -> Operands:
        recording = self.chunking.recording
        assert recording is not None
        if not self.is_called:
            raise self.chunking.refusal("it calls the forward of its head, {}, directly", "Call the module itself")
        if self.is_quantized:
            logits = self.replay_whole_layer(recording, *args)
        else:
            with _LazyLinear(recording):
                logits = self.__wrapped__(*args, **kwargs)
        if not isinstance(logits, LazyLogits):
            raise self.chunking.refusal("its head, {}, does not compute the logits with F.linear")
        self.logits = logits
        return Operands(tuple(leaf.tensor for leaf in leaves_of(logits.node)))

    def replay_whole_layer(self, recording: Recording, hidden: torch.Tensor) -> LazyLogits:
        """Only its own forward can multiply by a quantized weight, so each chunk runs that."""
        require_frozen_if_quantized(self.chunking.sites)
        node = operation(self.__wrapped__, hidden.device, Leaf(hidden.view_as(hidden), has_rows=True))
        with torch.no_grad():
            empty = self.__wrapped__(hidden.new_zeros(2, hidden.shape[-1]))[:0]  # bitsandbytes needs some rows
        in_fp16 = node.in_fp16 or getattr(self.module, "compute_dtype", None) == torch.float16
        return LazyLogits(recording, replace(node, in_fp16=in_fp16), empty)


class _LayerCall(Override):
    """The call of the same layer. It runs around the hooks, and makes logits of the operands that they return."""

    stays_when_unsharded = True

    def __init__(self, layer: nn.Module, forward: _LayerForward) -> None:
        super().__init__(layer, CALL)
        self.forward = forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.forward.chunking.recording is None:
            return self.__wrapped__(*args, **kwargs)
        return self.defer(*args, **kwargs)

    @torch.compiler.disable
    def defer(self, *args: Any, **kwargs: Any) -> LazyLogits:
        forward = self.forward
        forward.is_called = True
        try:
            operands = self.__wrapped__(*args, **kwargs)
            logits = forward.logits
        finally:
            forward.is_called, forward.logits = False, None
        if logits is None or not isinstance(operands, Operands):
            raise forward.chunking.refusal("a hook or a patch replaces the output of its head, {}", "Remove that")
        logits.node = with_tensors(logits.node, dict(zip(leaves_of(logits.node), operands.tensors, strict=True)))
        return logits
