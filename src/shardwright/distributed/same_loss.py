"""Observes that the ranks of each batch group backpropagate the same loss.

They do not if the script's loss uses a tensor from inside a split region, of which each rank has only its part. After a
call that `same_batch` has checked, each rank notes what the backward passes that reach the model start from. That takes
no exchange, so ranks need not agree on their passes. They compare the notes at the next step, or the next checked call.
"""

import functools
import math
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from shardwright._compat.autograd import in_backward
from shardwright._compat.backward_roots import observe_backward
from shardwright.distributed.batch_groups import layout_of
from shardwright.distributed.fingerprint import project
from shardwright.distributed.mesh import Mesh
from shardwright.errors import ShardwrightError
from shardwright.log import warn

_PLACE = "the comparison of the losses of ranks that share a batch"
_MOST_PASSES = 16
# By how much rounding may part two ranks' losses. A device may choose other kernels on each rank, and use TF32.
_ON_HOST, _ON_DEVICE, _IN_16_BITS = 1e-5, 1e-3, 0.03
_CAUSES = (
    "The loss probably uses a tensor of which each rank has only its own tokens, heads or features: one from a hook "
    "on a layer inside a block, from a call of such a layer, or from a cache. Or its targets differ by rank, "
    "or a weight was edited on some ranks only."
)
_FIX = (
    "Compute it from the outputs of the model or of whole blocks, and from data that is split by world().data_rank. "
    "Or remove {options}. If the gradients are equal all the same, pass audit=False."
)

_watching: "weakref.WeakSet[SameLoss]" = weakref.WeakSet()


class DifferentLosses(ShardwrightError):
    """Raised on every rank."""


@dataclass(frozen=True, kw_only=True)
class _Start:
    """A root of a backward pass, or the gradient that was given for it."""

    values: tuple[float, ...]  # a scalar's value, or a tensor's projections
    norm: float
    unit: float  # the least size that rounding is measured against, since a loss's terms may cancel
    rounding: float

    def distance(self, other: "_Start") -> float:
        if not math.isfinite(self.norm + other.norm):
            return 0.0  # an overflow, which the step deals with
        return math.dist(self.values, other.values) if len(self.values) == len(other.values) else math.inf

    def contrast(self, other: "_Start") -> str:
        if len(self.values) == len(other.values) == 1:
            return f"different losses, {self.values[0]:.7g} and {other.values[0]:.7g}"
        return "from different tensors, or with different gradients"


class SameLoss:
    """Notes what one model's backward passes start from, while it is watching, and compares the ranks' notes."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.rounding = _ON_HOST
        self.passes: list[list[_Start]] = []
        self.multiplier: float | torch.Tensor | None = None  # of the running pass's loss, once it has reached the model
        self.has_warned = False

    def watch(self, in_16_bits: bool) -> None:
        """Notes the passes from now until the next comparison. All ranks call it."""
        _observe_passes()
        _watching.add(self)
        self.rounding = _IN_16_BITS if in_16_bits else _ON_HOST if self.mesh.device.type == "cpu" else _ON_DEVICE

    def note_reached(self, scale: float, weight: float | torch.Tensor | None) -> None:
        """The running pass has reached the model, from a loss that `sw.backward` has multiplied by these."""
        if self in _watching and len(self.passes) < _MOST_PASSES:
            self.multiplier = scale if weight is None else scale * weight

    def note_pass(self, tensors: Sequence[object]) -> None:
        if self.multiplier is not None:
            # A subclass, such as a DTensor, stands for a whole value, and reading it might communicate.
            plain = [each for each in tensors if type(each) is torch.Tensor and each.layout == torch.strided]
            unit = float(self.multiplier)
            starts = [self._describe(each, unit) for each in plain if each.is_floating_point() and each.numel()]
            self.passes.append(starts)

    def _describe(self, tensor: torch.Tensor, unit: float) -> _Start:
        rounding = _IN_16_BITS if tensor.dtype.itemsize <= 2 else self.rounding
        if tensor.numel() == 1:
            value = tensor.detach().item()
            return _Start(values=(value,), norm=abs(value), unit=unit, rounding=rounding)
        projections, norm = project(tensor)
        if not all(bound.isfinite() for bound in tensor.detach().aminmax()):
            norm = math.inf
        return _Start(values=projections, norm=norm, unit=0.0, rounding=rounding)

    def compare(self) -> None:
        """Raises on every rank if a group's ranks have backpropagated different losses. All ranks call it."""
        if self not in _watching:
            return
        _watching.remove(self)
        mesh, mine, self.passes = self.mesh, self.passes, []
        by_rank = mesh.control.gather(_PLACE, mine)
        layout = layout_of(mesh)
        fix, doubt = _FIX.format(options=layout.names), ""
        for rank, passes in enumerate(by_rank):
            first = rank - rank % mesh.batch.size
            for ours, theirs in _in_pairs(by_rank[first], passes):
                distance, size = ours.distance(theirs), max(ours.norm, theirs.norm)
                if distance > _ON_HOST * size:
                    found = (
                        f"ranks {first} and {rank} share a batch under {layout}, "
                        f"but backpropagated {ours.contrast(theirs)}."
                    )
                    if distance > ours.rounding * max(size, ours.unit):
                        raise DifferentLosses(found, _CAUSES, fix)
                    doubt = doubt or found
        if doubt and mesh.is_main and not self.has_warned:
            self.has_warned = True
            warn(f"{doubt} That may be rounding, which does no harm. If not, the gradients are wrong. {_CAUSES} {fix}")


def _in_pairs(first: list[list[_Start]], other: list[list[_Start]]) -> Iterator[tuple[_Start, _Start]]:
    for ours, theirs in zip(first, other, strict=False):
        yield from zip(ours, theirs, strict=False)


@functools.cache
def _observe_passes() -> None:
    observe_backward(_around_pass)


@contextmanager
def _around_pass(roots_and_gradients: Sequence[object]) -> Iterator[None]:
    watching = [] if in_backward() else list(_watching)  # an inner pass is reentrant checkpointing's
    for each in watching:
        each.multiplier = None
    yield
    for each in watching:
        each.note_pass(roots_and_gradients)
