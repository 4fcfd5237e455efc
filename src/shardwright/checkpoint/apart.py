"""Saves in which the main rank cannot know whether the others take part, as in accelerate's `save_state`.

The main rank's checkpoint is complete by itself. Each other rank that does call adds a *supplement*: a checkpoint of
its own random state and stateful objects, in `rank-<r>/<stamp>/`. The *stamp* names the job and its step, so that a
supplement is never taken for that of another save to the same path.

Weights must be whole. Where optimizer state is sharded the save is *deferred*: the main rank keeps a copy of all that
it holds, and the others add their shards when the ranks next meet, which must be before their next step.
"""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from shardwright.checkpoint import background, series
from shardwright.checkpoint.alone import refuse_inside_unsharded
from shardwright.checkpoint.collect import Collector
from shardwright.checkpoint.objects import STATEFUL_KINDS, by_kind
from shardwright.checkpoint.save import collect, store
from shardwright.distributed.control import ControlChannel
from shardwright.distributed.world import World, current_world

Kinds = dict[str, list[Any]]


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """What the main rank has collected of a save that is still to be written."""

    path: Path
    collector: Collector
    content: dict[str, Any]
    run: series.Run


def supplement_path(path: Path, rank: int, stamp: str) -> Path:
    return path / f"rank-{rank:05d}" / stamp


@torch.no_grad()
def collect_on_main(
    path: Path, kinds: Kinds, extras: Any, trainable_only: bool, stamp: str, is_deferred: bool
) -> Snapshot:
    """Collects the main rank's part of a checkpoint, without any exchange."""
    refuse_inside_unsharded("save_state()")
    background.wait()
    collector = Collector(_out_of_touch() if is_deferred else _as_only_rank(), trainable_only, replicas_help=False)
    content = collect(collector, kinds, extras) | {"apart": {"ranks": current_world().size, "stamp": stamp}}
    if is_deferred:
        collector.copy_to_host()
    return Snapshot(path=path, collector=collector, content=content, run=series.run_of(kinds["model"]))


def write_alone(snapshot: Snapshot) -> None:
    store(snapshot.path, snapshot.collector, snapshot.content, snapshot.run, ControlChannel())


def save_supplement(path: Path, kinds: Kinds, stamp: str) -> None:
    """On another rank, writes what is its own, without any exchange."""
    collector = Collector(_as_only_rank(), trainable_only=False)
    own = {kind: things if kind in STATEFUL_KINDS else [] for kind, things in kinds.items()}
    content = collect(collector, own, None)
    store(supplement_path(path, current_world().rank, stamp), collector, content, series.run_of([]), ControlChannel())


def remove_older_supplements(path: Path, stamp: str) -> None:
    """Removes this rank's supplements to checkpoints that the one with this stamp has replaced."""
    current = supplement_path(path, current_world().rank, stamp)
    for older in current.parent.glob("[0-9a-f]" * len(stamp)):
        if older != current:
            shutil.rmtree(older, ignore_errors=True)


@torch.no_grad()
def finish_deferred(snapshot: Snapshot | None, optimizers: list[Optimizer], place: str) -> None:
    """Writes the main rank's snapshot with the others' optimizer shards. All ranks call it, and those pass None."""
    control = current_world().control
    with control.propagating_errors(place):
        background.wait()
    path, count = control.broadcast((snapshot.path, len(snapshot.content["optimizer"])) if snapshot else (Path(), 0))
    with control.propagating_errors(place):
        if snapshot is None:
            collector = Collector(_out_of_touch(), trainable_only=False, replicas_help=False)
            saved = optimizers[:count]  # more may have been prepared since
            content = collect(collector, by_kind(saved, place), None)
            snapshot = Snapshot(path=path, collector=collector, content=content, run=series.run_of([]))
    assert snapshot is not None
    store(path, snapshot.collector, snapshot.content, snapshot.run, control)


def _out_of_touch() -> World:
    """Returns this rank's world with a channel on which nobody else is waited for."""
    return replace(current_world(), control=ControlChannel())


def _as_only_rank() -> World:
    return replace(_out_of_touch(), rank=0, size=1)
