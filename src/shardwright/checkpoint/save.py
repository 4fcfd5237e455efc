"""`save`: the ranks agree on a manifest, each writes its own file, and rank 0 commits.

Rank 0 receives one description of each tensor and one record of each file. No exchange grows with their product.
"""

import os
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from shardwright.checkpoint import background as background_saves
from shardwright.checkpoint import datafile, drafts, folder, series, tiling
from shardwright.checkpoint.alone import refuse_inside_unsharded
from shardwright.checkpoint.collect import Collector
from shardwright.checkpoint.objects import by_kind, require_same_call
from shardwright.checkpoint.state import before_storing, engines_in
from shardwright.distributed.control import ControlChannel
from shardwright.distributed.device import CPU
from shardwright.distributed.layout import job_layout
from shardwright.distributed.world import current_world
from shardwright.errors import ShardwrightError
from shardwright.options import values
from shardwright.step.changes import require_state_to_fit
from shardwright.step.rebind import engines_of

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class _Save:
    """A save that the ranks have agreed on, and that remains to be written."""

    data: Path  # the data folder, inside the checkpoint's
    content: dict[str, Any]  # of the manifest; only rank 0's is complete
    listed: list[str]  # the names of the manifest's tensors
    own: list[str]  # the names of this rank's own tensors
    chunks: dict[str, torch.Tensor]  # what this rank writes, of both
    keep: int | None
    run: series.Run
    control: ControlChannel


@torch.no_grad()
def save(
    path: str | os.PathLike[str],
    *objects: Any,
    extras: Any = None,
    background: bool = False,
    keep: int | None = None,
    trainable_only: bool = False,
) -> Future[None] | None:
    """Writes a checkpoint that `load` resumes on any engine and rank count. Every rank calls it.

    Args:
        path: The checkpoint's folder, which all ranks can reach. A checkpoint that is there is replaced atomically.
        *objects: Models, optimizers, schedulers, prepared loaders, an `EMA`, or anything else with a `state_dict`.
        extras: Plain values and tensors, which `load` returns. Rank 0's are stored.
        background: Whether to return as soon as the state has been copied to the host.
        keep: How many checkpoints of this one's series to leave, such as `step-100` and `step-200`. By default, all.
        trainable_only: Whether to leave out frozen parameters.

    Returns:
        With `background`, a future whose `result()` waits for the save and raises its failure. Otherwise `None`.

    Example:
        sw.save(f"run/step-{opt.steps}", model, opt, loader, extras={"best": best}, keep=2)
    """
    refuse_inside_unsharded("save()")
    world = current_world()
    control = world.control
    with control.propagating_errors("save()"):
        background_saves.wait()
        target = folder.absolute(path)
        kinds = by_kind(objects, "save()")
        keep = None if keep is None else values.count("keep", keep)
        background = values.flag("background", background)
        trainable_only = values.flag("trainable_only", trainable_only)
    facts = {"the path": str(target), "background": str(background), "trainable_only": str(trainable_only)}
    require_same_call("save()", facts, kinds, control)
    _audit(kinds)
    collector = Collector(world, trainable_only)
    content = collect(collector, kinds, extras)
    return store(target, collector, content, series.run_of(kinds["model"]), control, background, keep)


def store(
    target: Path,
    collector: Collector,
    content: dict[str, Any],
    run: series.Run,
    control: ControlChannel,
    background: bool = False,
    keep: int | None = None,
) -> Future[None] | None:
    """Writes what the ranks of `control` have collected."""
    content["data"], tilings = control.broadcast((folder.new_data_folder(), _merge(collector, content, control)))
    data = target / content["data"]
    with ExitStack() as undo:
        with control.propagating_errors("save()"):
            own = collector.own_tensors(content["differ_by_rank"])
            chunks = collector.chunks(tilings) | own
            if control.rank == 0:
                undo.callback(folder.withdraw, data)
                _make_folder(data)
                content |= {"lineage": run.lineage_for(target), **tiling.to_json(tilings)}
            if background:
                chunks = background_saves.copy_to_host(chunks)
        if background:
            control = background_saves.channel_beside(control)
        undo.pop_all()
    agreed = _Save(
        data=data,
        content=content,
        listed=list(tilings),
        own=list(own),
        chunks=chunks,
        keep=keep,
        run=run,
        control=control,
    )
    if background:
        return background_saves.start(lambda: _write(agreed))
    _write(agreed)
    return None


def _audit(kinds: dict[str, list[Any]]) -> None:
    engines = [engine for model in kinds["model"] for engine in engines_in(model)]
    stepped = [engine for optimizer in kinds["optimizer"] for engine in engines_of(optimizer)]
    for engine in stepped:
        require_state_to_fit(engine)
    before_storing(list(dict.fromkeys([*engines, *stepped])), "save()")


def collect(collector: Collector, kinds: dict[str, list[Any]], extras: Any) -> dict[str, Any]:
    """Returns the manifest's content as far as this rank knows it."""
    world, models = collector.world, kinds["model"]
    states = [collector.gather_state(optimizer) for optimizer in kinds["optimizer"]]
    objects = collector.gather_objects(kinds)
    with world.control.propagating_errors("save()"):
        content: dict[str, Any] = {
            "ranks": world.size,
            "trainable_only": collector.trainable_only,
            "classes": {kind: [type(thing).__name__ for thing in things] for kind, things in kinds.items()},
            "extras": collector.from_main({} if extras is None else extras, "extras"),
            "model": [collector.model(f"model {i}", model) for i, model in enumerate(models)],
            "EMA": [collector.ema(f"EMA {i}", ema) for i, ema in enumerate(kinds["EMA"])],
            "optimizer": [
                collector.optimizer(f"optimizer {i}", optimizer, states[i], models)
                for i, optimizer in enumerate(kinds["optimizer"])
            ],
        }
        if (group_size := job_layout(current_world().size).group_size) > 1:
            content["batch_group_size"] = group_size
        digests = collector.rank_states(objects)
    extremes = world.control.all_max([signed for value in digests.values() for signed in (value, -value)])
    content["differ_by_rank"] = [name for i, name in enumerate(digests) if extremes[2 * i] != -extremes[2 * i + 1]]
    return content


def _merge(collector: Collector, content: dict[str, Any], control: ControlChannel) -> dict[str, tiling.Tiling]:
    """Completes rank 0's optimizer entries with the other ranks' descriptions, and returns all tilings there."""
    mine = collector.tilings, [entry["state"] for entry in content["optimizer"]]
    tilings: dict[str, tiling.Tiling] = {}
    for described, states in _gather_on_main(mine, control):
        tilings |= described
        for entry, state in zip(content["optimizer"], states, strict=True):
            entry["state"] |= state
    return tiling.balance(tilings)


def _gather_on_main(value: T, control: ControlChannel) -> list[T]:
    """Returns every rank's value on rank 0, and nothing elsewhere. `gather_object` would pad each to the longest."""
    if control.rank:
        dist.send_object_list([value], 0, control.group, CPU)
        return []
    gathered = [value]
    for rank in range(1, control.size):
        received: list[Any] = [None]
        dist.recv_object_list(received, rank, control.group, CPU)
        gathered += received
    return gathered


def _make_folder(data: Path) -> None:
    """Makes the data folder, and clears what killed saves have left, whose room on the disk this one may need."""
    try:
        now = folder.claim(data)
    except drafts.CannotRename as error:
        raise _cannot_rename(data.parent, error) from error
    except OSError as error:
        raise ShardwrightError(f"save() cannot make the folder {data.parent} ({error}).", "Name another.") from error
    for path in (data.parent, *series.siblings(data.parent)):
        folder.remove_abandoned(path, now)


def _write(agreed: _Save) -> None:
    """Writes this rank's file. Once all files are on the disk, rank 0 commits and removes what is now old."""
    control, path = agreed.control, agreed.data.parent
    try:
        with control.propagating_errors("the writing in save()"), _explaining_failure(path, control.rank):
            file = agreed.data / folder.data_file(control.rank)
            record = datafile.write(file, agreed.listed, agreed.chunks, agreed.own)
        files = _gather_on_main(record, control)
    except BaseException:
        if control.rank == 0:
            folder.withdraw(agreed.data)
        raise
    with control.propagating_errors("the end of save()"):
        if control.rank == 0:
            _commit(agreed, files)


def _commit(agreed: _Save, files: list[dict[str, Any]]) -> None:
    path, lineage = agreed.data.parent, agreed.content["lineage"]
    try:
        with _explaining_failure(path, 0):
            folder.publish(path, {**agreed.content, "files": files})
    except BaseException:
        folder.withdraw(agreed.data)
        raise
    agreed.run.add(path, lineage)
    folder.remove_unused(path)
    if agreed.keep:
        series.prune(path, agreed.keep, lineage)


@contextmanager
def _explaining_failure(path: Path, rank: int) -> Iterator[None]:
    try:
        yield
    except drafts.CannotRename as error:
        raise _cannot_rename(path, error) from error
    except Exception as error:
        raise ShardwrightError(
            f"rank {rank} could not write {path} ({type(error).__name__}: {error}).",
            "Earlier checkpoints are untouched. Check that the disk has room and that every rank can reach it.",
        ) from error


def _cannot_rename(path: Path, error: drafts.CannotRename) -> ShardwrightError:
    return ShardwrightError(
        f"save() cannot write {path}: {error}, as a mounted S3 bucket cannot. Earlier checkpoints are untouched.",
        "Save to a disk or a network file system that every rank reaches. Then copy that folder here, "
        f"{folder.MANIFEST} last; load() reads the copy.",
    )
