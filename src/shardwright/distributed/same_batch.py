"""Observes that the ranks of each batch group give a model the same inputs, and draw the same random numbers.

Otherwise they would join parts of different batches, or hang on parts of different shapes. Like the audit, it looks at
a vanishing share of calls. A *mode* is whether the model trains and whether gradients are on, and a *stretch* is a run
of calls in one mode.

A random stream that differs is harmless if one of the group's ranks has not touched it since it was last equal: no draw
that all of them make has come from it. The group then takes its first rank's again.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from shardwright._compat.autograd import in_backward
from shardwright.distributed import rng
from shardwright.distributed.batch_groups import WHEN_KNOWN, layout_of, share_streams
from shardwright.distributed.control import digest
from shardwright.distributed.fingerprint import fingerprint, project
from shardwright.distributed.layout import job_layout
from shardwright.distributed.mesh import Mesh
from shardwright.distributed.same_loss import SameLoss
from shardwright.errors import ShardwrightError
from shardwright.log import dtype_text
from shardwright.nested import is_dtensor, tensors_in

_PLACE = "a call of a model whose ranks share a batch"
_PERIOD = 1024
_LONG_STRETCH = 32  # calls, after which a change of mode is no part of a steady step
# How far the ranks' floating-point inputs may differ, as a share of their norm: another model may have computed them.
_ROUNDING = {2: 0.03, 4: 1e-3, 8: 1e-9}
_SEED = "After prepare(), seed with sw.seed(n), not by rank. For a draw on one rank alone, use a generator of its own."


def is_due(count: int) -> bool:
    """Whether this is one of the numbers 1, 2, 4, 8 and so on, or then a multiple of 1,024."""
    return count > 0 and (count % _PERIOD == 0 or count & (count - 1) == 0)


@dataclass(frozen=True, kw_only=True)
class _Input:
    """What ranks compare of one input."""

    text: str  # a tensor's shape and dtype, or a plain value
    checksum: int = 0
    projections: tuple[float, ...] = ()  # of a floating-point tensor, on a few fixed directions
    tolerance: float = 0.0

    def has_values_of(self, other: "_Input") -> bool:
        if self.checksum == other.checksum:
            return True
        return bool(self.projections) and math.dist(self.projections, other.projections) <= self.tolerance


class SameBatch:
    """Counts one model's calls, and compares the ranks on those that are due."""

    def __init__(self, module: nn.Module, mesh: Mesh, in_16_bits: bool) -> None:
        self.module, self.mesh, self.in_16_bits = module, mesh, in_16_bits
        self.same_loss = SameLoss(mesh)
        self.layout = layout_of(mesh)  # the job's, at the latest call
        self.mode: tuple[bool, bool] | None = None
        self.calls: Counter[tuple[bool, bool]] = Counter()
        self.stretches: Counter[tuple[bool, bool]] = Counter()
        self.lengths = [0, 0]  # of the last two stretches, so that both ends of an evaluation are due
        # Tensors that the model has returned. One that comes back, such as a cache of keys, may be this rank's part.
        self.returned = WeakIdKeyDictionary()

    def before_call(self, args: Any, kwargs: Any) -> None:
        """Raises on every rank if this call is due and a group's ranks differ."""
        _uncompiled(self._before_call)(args, kwargs)

    def after_call(self, output: Any) -> None:
        if not torch.is_grad_enabled():
            _uncompiled(self._note_returned)(output)

    def _note_returned(self, output: Any) -> None:
        for tensor in tensors_in(output):
            self.returned[tensor] = True

    def _before_call(self, args: Any, kwargs: Any) -> None:
        if not in_backward() and self._count_call():
            self.same_loss.compare()
            self._compare(args, kwargs)
            if torch.is_grad_enabled():
                self.same_loss.watch(self.in_16_bits or torch.is_autocast_enabled(self.mesh.device.type))

    def _count_call(self) -> bool:
        """Returns whether the call is due."""
        mode, layout = (self.module.training, torch.is_grad_enabled()), job_layout(self.mesh.job.size)
        self.calls[mode] += 1
        due = is_due(self.calls[mode]) or layout != self.layout
        if mode != self.mode:
            self.stretches[mode] += 1
            due = due or is_due(self.stretches[mode]) or max(self.lengths) >= _LONG_STRETCH
            self.lengths = [self.lengths[-1], 0]
        self.mode, self.layout = mode, layout
        self.lengths[-1] += 1
        return due

    @torch.no_grad()
    def _compare(self, args: Any, kwargs: Any) -> None:
        mesh = self.mesh
        named = {f"argument {number}": value for number, value in enumerate(args, 1)} | kwargs
        inputs = {path: found for name, value in named.items() for path, found in self._describe(name, value)}
        streams, before = _digests(rng.capture(mesh.device)), _digests(rng.last_shared)
        untouched = {name for name, state in streams.items() if state == before.get(name)}
        by_rank = mesh.control.gather(_PLACE, (inputs, streams, untouched))
        any_parted = False
        for rank, (their_inputs, their_streams, _) in enumerate(by_rank):
            first = rank - rank % mesh.batch.size
            pair = f"ranks {first} and {rank} share a batch under {layout_of(mesh)}"
            first_inputs, first_streams, _ = by_rank[first]
            parted = [name for name, state in first_streams.items() if state != their_streams[name]]
            difference = _first_difference(first_inputs, their_inputs)
            if difference:
                raise ShardwrightError(
                    f"{pair}, but gave the model different inputs: {difference}.",
                    "Prepare the loader with the model or after it. Split any other data not by rank, but by "
                    f"world().data_rank and data_size, {WHEN_KNOWN}.",
                    *([f"Their random streams ({', '.join(parted)}) differ too. {_SEED}"] if parted else []),
                )
            harmless = {name for *_, names in by_rank[first : first + mesh.batch.size] for name in names}
            if in_use := [name for name in parted if name not in harmless]:
                raise ShardwrightError(
                    f"{pair}, but their random streams ({', '.join(in_use)}) differ, and all of them have seeded or "
                    "drawn from these. So their dropout, or the script's own draws, would differ too.",
                    _SEED,
                )
            any_parted = any_parted or bool(parted)
        if any_parted:
            share_streams(mesh, _PLACE)
        else:
            rng.note_shared(mesh.device)

    def _describe(self, path: str, value: Any) -> Iterator[tuple[str, _Input]]:
        if isinstance(value, torch.Tensor):
            if value not in self.returned and not is_dtensor(value):
                yield path, _describe_tensor(value)
        elif isinstance(value, Mapping):
            for key, item in value.items():
                yield from self._describe(f"{path}[{key!r}]", item)
        elif isinstance(value, (list, tuple)):
            for index, item in enumerate(value):
                yield from self._describe(f"{path}[{index}]", item)
        elif isinstance(value, (int, float, str)):
            yield path, _Input(text=repr(value)[:40], checksum=digest(value))
        elif hasattr(value, "__dataclass_fields__") and not isinstance(value, type):
            for name in value.__dataclass_fields__:
                yield from self._describe(f"{path}.{name}", getattr(value, name, None))


def _uncompiled(function: Callable[..., None]) -> Callable[..., None]:
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def _describe_tensor(tensor: torch.Tensor) -> _Input:
    text = f"{dtype_text(tensor.dtype)} {tuple(tensor.shape)}"
    if tensor.is_meta or not tensor.is_floating_point() or tensor.layout != torch.strided:
        return _Input(text=text, checksum=fingerprint(tensor))
    projections, norm = project(tensor)
    return _Input(
        text=text,
        checksum=fingerprint(tensor),
        projections=projections,
        tolerance=_ROUNDING.get(tensor.dtype.itemsize, 0.0) * norm,
    )


def _first_difference(first: dict[str, _Input], other: dict[str, _Input]) -> str:
    for path in first | other:
        if path not in first or path not in other:
            return f"only one passed {path}"
        if first[path].text != other[path].text:
            return f"{path} is {first[path].text} on one and {other[path].text} on the other"
        if not first[path].has_values_of(other[path]):
            return f"{path} has other values"
    return ""


def _digests(streams: dict[str, Any]) -> dict[str, int]:
    digests = {}
    for name, state in streams.items():
        if name == "numpy":
            _, key, *position = state
            digests[name] = digest((key.tolist(), position))
        else:
            digests[name] = fingerprint(state) if isinstance(state, torch.Tensor) else digest(state)
    return digests
