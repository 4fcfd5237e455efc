"""Compares what all ranks should have alike: step counts, learning rates and replicated weights.

It runs on a vanishing share of steps, and before weights are stored. It catches the faults that nobody has thought of.
"""

import math
import traceback
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from shardwright.distributed.control import ControlChannel, digest
from shardwright.distributed.fingerprint import fingerprint
from shardwright.distributed.rendezvous import Rendezvous
from shardwright.distributed.sharding import ShardSpec
from shardwright.engines.base import Engine, param_info_of
from shardwright.engines.contents import survey_prepared
from shardwright.errors import ShardwrightError
from shardwright.nested import local_tensor, raw_bytes
from shardwright.paths import display_path
from shardwright.planning.survey import PREPARED
from shardwright.step.window import Window

_ROUNDING = {2: 2.0**-7, 4: 1e-5}  # of a tensor's largest value, by the bytes of its dtype
_GRACE = 2.0  # seconds to wait for the other ranks, in a call that one rank may make alone
_EDITED = (
    "Likely causes: weights or gradients that are edited or loaded on one rank, or from a rank's own data or random "
    "numbers; an optimizer that draws random numbers; a step that one rank skipped; faulty hardware. Make every edit "
    "on all ranks, with the same values."
)
_UNPREPARED = (
    "Likely cause: its optimizer was not prepared, so nothing synchronizes it. Pass the optimizer to prepare()."
)
_OPT_OUT = "If the ranks are meant to differ, pass audit=False to prepare()."

# For each model, the optimizers that have stepped it, numbered in the order of their first steps.
_optimizers: "weakref.WeakKeyDictionary[Engine, list[tuple[weakref.ref[Optimizer], weakref.ref[Window]]]]"
_optimizers = weakref.WeakKeyDictionary()
_calls: Counter[tuple[int, int]] = Counter()  # since the latest barrier: by its number and the place in the script
_last_rendezvous: dict[int, Rendezvous] = {}  # by the place in the script


def enrol(optimizer: Optimizer, window: Window) -> None:
    """Has later audits of the optimizer's models include it."""
    for engine in window.members:
        known = _optimizers.setdefault(engine, [])
        if not any(other() is optimizer for other, _ in known):
            known.append((weakref.ref(optimizer), weakref.ref(window)))


def audit(engines: Sequence[Engine], place: str, outside: Sequence[torch.Tensor] = ()) -> None:
    """Raises on every rank if they differ. All ranks call it."""
    engines = [engine for engine in engines if engine.options.audit and engine.mesh.job.size > 1]
    if not engines:
        return
    control, where = engines[0].mesh.control, f"the audit {place}"
    counts = {(i, j): facts for i, engine in enumerate(engines) for j, facts in _counts(engine).items()}
    low, high = control.barrier(where, digest(counts))
    if low != high:
        _compare_counts(control.gather(where, counts), where)
    for engine in engines:
        replicas = _replicas(engine)
        mesh = engine.mesh
        kinds = [_EVERYWHERE]
        if mesh.shard.size > 1 and mesh.replicate.size > 1:
            kinds.append(_Holders(shards=mesh.shard.size, stride=mesh.tensor.size))
        if mesh.tensor.size > 1 and mesh.copies.size > 1:
            kinds.append(_Holders(shards=mesh.model.size, stride=1))
        for holders in kinds:
            _compare_weights([replica for replica in replicas if replica.holders == holders], holders, control, where)
    if outside:
        names = (f"tensor {number} outside the model, of shape {tuple(t.shape)}," for number, t in enumerate(outside))
        replicas = [_Replica(name, tensor.detach()) for name, tensor in zip(names, outside, strict=True)]
        _compare_weights(replicas, _EVERYWHERE, control, where, _UNPREPARED)


def all_are_here(engine: Engine, place: str) -> bool:
    """Whether an audit is wanted and can take place, in a call that the main rank may also make alone."""
    control = engine.mesh.control
    if not engine.options.audit or control.size == 1:
        return False
    # Ranks are in the same call if they came through the same lines, as often, since they last met.
    lines = digest([line for _, line in traceback.walk_stack(None)])
    for earlier in [key for key in _calls if key[0] != control.barriers]:
        del _calls[earlier]
    _calls[control.barriers, lines] += 1
    last, rendezvous = (
        _last_rendezvous.get(lines),
        Rendezvous(control, f"{place} {lines} {_calls[control.barriers, lines]}"),
    )
    _last_rendezvous[lines] = rendezvous
    return rendezvous.all_arrive(_GRACE if last is None or last.control is not control or last.all_have_come() else 0)


@dataclass(frozen=True)
class _Counts:
    name: str
    steps: int
    micro_step: int
    rates: tuple[float, ...]


def _counts(engine: Engine) -> dict[int, _Counts]:
    found = {}
    for number, (optimizer_reference, window_reference) in enumerate(_optimizers.get(engine, ())):
        optimizer, window = optimizer_reference(), window_reference()
        if optimizer is not None and window is not None:
            rates = tuple(float(group.get("lr") or 0) for group in optimizer.param_groups)
            found[number] = _Counts(type(optimizer).__name__, window.steps, window.micro_step, rates)
    return found


def _compare_counts(everyone: list[dict[tuple[int, int], _Counts]], where: str) -> None:
    for rank, theirs in enumerate(everyone):
        for key in sorted(everyone[0].keys() & theirs.keys()):  # a deleted optimizer is not collected on all at once
            first, other = everyone[0][key], theirs[key]
            if (first.steps, first.micro_step) != (other.steps, other.micro_step):
                raise ShardwrightError(
                    f"{where} found that {first.name} has taken {_steps_text(first)} on rank 0 and "
                    f"{_steps_text(other)} on rank {rank}.",
                    "Likely causes: a step or a batch that only some ranks skip, as after a NaN loss. Decide for all "
                    "ranks, for example on sw.mean(loss).",
                    _OPT_OUT,
                )
            for group, (one, another) in enumerate(zip(first.rates, other.rates, strict=False)):
                if not math.isclose(one, another, rel_tol=1e-6):
                    raise ShardwrightError(
                        f"{where} found that the learning rate of {first.name}'s group {group} is {one:g} on rank 0 "
                        f"and {another:g} on rank {rank}.",
                        "Likely causes: a scheduler that only some ranks step, or one that follows a rank's own "
                        "metric. Step it on every rank, with sw.mean(metric).",
                        _OPT_OUT,
                    )


def _steps_text(counts: _Counts) -> str:
    return f"{counts.steps} steps" + (f" and {counts.micro_step} deferred ones" if counts.micro_step else "")


class _Holders(NamedTuple):
    """The ranks that split one copy of a tensor."""

    shards: int
    stride: int

    def first_like(self, rank: int) -> int:
        """Returns the first rank that holds the same elements as this one."""
        return rank // self.stride % self.shards * self.stride


_EVERYWHERE = _Holders(shards=1, stride=1)


def _holders_of(spec: ShardSpec) -> _Holders:
    ranks = spec.shards.job_ranks
    return _Holders(shards=len(ranks), stride=ranks[1] - ranks[0]) if len(ranks) > 1 else _EVERYWHERE


@dataclass(frozen=True)
class _Replica:
    path: str
    value: torch.Tensor
    holders: _Holders = _EVERYWHERE


def _replicas(engine: Engine) -> list[_Replica]:
    if engine.adopter is not None and (model := engine.adopter()) is not None:
        engine = model
    if PREPARED in vars(engine.module):
        found = [(each.path, each.tensor) for each in survey_prepared(engine.module) if each.kind == "parameter"]
    else:
        found = [(info.path, info.tensor) for info in engine.params]
    replicas = []
    for path, tensor in found:
        info = param_info_of(tensor)
        if info is None:  # added under an engine that cannot adopt it; rank 0's value is the one that is stored
            continue
        if info.spec.is_sharded:
            if info.spec.replicas.size > 1:
                replicas.append(_Replica(display_path(path), info.engine.local_shard(info), _holders_of(info.spec)))
        elif info.trains or not info.format.library_owned:  # whose library may repack it at its first use
            replicas.append(_Replica(display_path(path), local_tensor(info.tensor)))
    return replicas


def _compare_weights(
    replicas: list[_Replica], holders: _Holders, control: ControlChannel, where: str, causes: str = _EDITED
) -> None:
    """Checksums find the weights that differ at all. Only those are sent, to see if it is by more than rounding."""
    checksums = {replica.path: (tuple(replica.value.shape), fingerprint(replica.value)) for replica in replicas}
    low, high = control.barrier(where, digest(checksums))
    if low == high:
        return
    digests = control.gather(where, digest(checksums))
    checked: set[tuple[int, int]] = set()
    for rank, theirs in enumerate(digests):
        source = holders.first_like(rank)
        if theirs == digests[source] or (source, theirs) in checked:
            continue
        checked.add((source, theirs))
        first, other = control.broadcast(checksums, source), control.broadcast(checksums, rank)
        values = {replica.path: replica.value for replica in replicas}
        for path in {**first, **other}:
            if first.get(path) == other.get(path):
                continue
            if path not in first or path not in other or first[path][0] != other[path][0]:
                difference = "has another shape, or is absent,"
            else:
                difference = control.broadcast(_difference(values.get(path), source, rank, control), rank)
            if difference:
                raise ShardwrightError(
                    f"{where} found that {path} {difference} on rank {rank} against rank {source}.",
                    causes,
                    _OPT_OUT,
                )


def _difference(value: torch.Tensor | None, source: int, rank: int, control: ControlChannel) -> str:
    """On `rank`, how its tensor differs from that of `source`, or nothing if it is by rounding."""
    if value is None or control.rank not in (source, rank):
        return ""
    mine = value.as_subclass(torch.Tensor).cpu().contiguous()
    if control.rank == source:
        dist.send(raw_bytes(mine), rank, control.group)
        return ""
    theirs = torch.empty_like(mine)
    dist.recv(raw_bytes(theirs), source, control.group)
    same = (mine == theirs) | (mine.isnan() & theirs.isnan())
    wide = torch.complex128 if mine.is_complex() else torch.float64
    error = float((mine[~same].to(wide) - theirs[~same].to(wide)).abs().max()) if not same.all() else 0.0
    exact = not (mine.is_floating_point() or mine.is_complex())
    rounding = 0.0 if exact else _ROUNDING.get(mine.dtype.itemsize, 1e-5)
    largest = float(theirs.abs().nan_to_num(0, 0, 0).max()) if rounding else 0.0
    return "" if error <= rounding * largest else f"differs by {error:.1e}"
