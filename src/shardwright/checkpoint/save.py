"""`save`."""

import os
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import CheckpointException

from shardwright.checkpoint import background as later
from shardwright.checkpoint import drafts, folder, series, writer
from shardwright.checkpoint.collect import Collector, states_in_rows
from shardwright.checkpoint.slots import by_kind
from shardwright.checkpoint.state import before_storing, engines_in
from shardwright.distributed.control import ControlChannel
from shardwright.distributed.world import World, current_world
from shardwright.errors import ShardwrightError
from shardwright.options import values
from shardwright.step.changes import require_state_to_fit
from shardwright.step.rebind import engines_of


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

    With `background`, it returns a future as soon as the state has been copied to the host.
    """
    world = current_world()
    with world.control.propagating_errors("save()"):
        later.wait()
        target = folder.absolute(path)
        kinds = by_kind(objects, "save()")
        keep = None if keep is None else values.count("keep", keep)
        background, trainable_only = (
            values.flag("background", background),
            values.flag("trainable_only", trainable_only),
        )
    facts = {"the path": str(target), "background": str(background), "trainable_only": str(trainable_only)}
    require_same_call("save()", facts, kinds, world.control)
    _audit(kinds)
    share, content = _collect(kinds, extras, trainable_only, world)

    content["data"] = world.control.broadcast(folder.new_data_folder())
    run = series.run_of(kinds["model"])
    with ExitStack() as undo:
        with world.control.propagating_errors("save()"):
            if world.is_main:
                undo.callback(folder.withdraw, target / content["data"])
                _make_folder(target / content["data"])
                content["lineage"] = run.lineage_for(target)
            if background:
                later.detach(share)
        control = later.line_beside(world.control) if background else world.control
        undo.pop_all()
    if not background:
        _write(share, target, content, keep, run, control)
        return None
    return later.start(lambda: _write(share, target, content, keep, run, control))


def require_same_call(call: str, facts: dict[str, str], kinds: dict[str, list[Any]], control: ControlChannel) -> None:
    counts = {f"the number of {kind}s": str(len(things)) for kind, things in kinds.items()}
    if difference := control.first_difference(call, facts | counts):
        rank, name, first, other = difference
        raise ShardwrightError(
            f"in {call}, {name} is {first} on rank 0 and {other} on rank {rank}.",
            "Every rank must make the same call, with one path that all can reach.",
        )


def _audit(kinds: dict[str, list[Any]]) -> None:
    engines = [engine for model in kinds["model"] for engine in engines_in(model)]
    stepped = [engine for optimizer in kinds["optimizer"] for engine in engines_of(optimizer)]
    for engine in stepped:
        require_state_to_fit(engine)
    before_storing(list(dict.fromkeys([*engines, *stepped])), "save()")


def _collect(kinds: dict[str, list[Any]], extras: Any, trainable_only: bool, world: World) -> tuple[writer.Share, Any]:
    collector, models = Collector(world, trainable_only), kinds["model"]
    states = [states_in_rows(optimizer) for optimizer in kinds["optimizer"]]
    with world.control.propagating_errors("save()"):
        content: dict[str, Any] = {
            "ranks": world.size,
            "live": True,
            "trainable_only": trainable_only,
            "classes": {kind: [type(thing).__name__ for thing in things] for kind, things in kinds.items()},
            "extras": collector.shared({} if extras is None else extras, "extras"),
            "model": [collector.model(f"model {i}", model) for i, model in enumerate(models)],
            "EMA": [collector.ema(f"EMA {i}", ema) for i, ema in enumerate(kinds["EMA"])],
            "optimizer": [
                collector.optimizer(f"optimizer {i}", optimizer, states[i], models)
                for i, optimizer in enumerate(kinds["optimizer"])
            ],
        }
        digests = collector.own(kinds)
    everyone = world.control.gather("save()", (digests, [entry["state"] for entry in content["optimizer"]]))
    for index, entry in enumerate(content["optimizer"]):
        entry["state"] = {key: tree for _, trees in everyone for key, tree in trees[index].items()}
    content["differ_by_rank"] = [name for name in digests if any(d[name] != digests[name] for d, _ in everyone)]
    collector.leave_to_main(digests.keys() - content["differ_by_rank"])
    return collector.share, content


def _make_folder(data: Path) -> None:
    """Also clears what killed saves have left, whose room on the disk this one may need."""
    try:
        now = folder.claim(data)
    except drafts.CannotRename as error:
        raise _cannot_rename(data.parent, error) from error
    except OSError as error:
        raise ShardwrightError(f"save() cannot make the folder {data.parent} ({error}).", "Name another.") from error
    for path in (data.parent, *series.siblings(data.parent)):
        folder.remove_abandoned(path, now)


def _cannot_rename(path: Path, error: drafts.CannotRename) -> ShardwrightError:
    return ShardwrightError(
        f"save() cannot write {path}: {error}, as a mounted S3 bucket cannot. Earlier checkpoints are untouched.",
        "Save to a disk or a network file system that every rank reaches. Then copy that folder here, "
        f"{folder.MANIFEST} last; load() reads the copy.",
    )


def _write(
    share: writer.Share, path: Path, content: dict[str, Any], keep: int | None, run: series.Run, control: ControlChannel
) -> None:
    try:
        writer.write(share, path, content, control)
    except BaseException as error:
        if control.rank == 0:
            folder.withdraw(path / content["data"])
        if not isinstance(error, CheckpointException):
            raise
        rank, (cause, _) = min(error.failures.items())
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        if isinstance(cause, drafts.CannotRename):
            raise _cannot_rename(path, cause) from cause
        raise ShardwrightError(
            f"rank {rank} could not write {path} ({type(cause).__name__}: {cause}).",
            "Earlier checkpoints are untouched. Check that the disk has room and that every rank can reach it.",
        ) from cause
    with control.propagating_errors("the end of save()"):
        if control.rank == 0:
            run.add(path, content["lineage"])
            folder.remove_unused(path)
            if keep:
                series.prune(path, keep, content["lineage"])
