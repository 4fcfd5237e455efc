"""`load`: every rank verifies all that it needs, and only then do the objects change."""

import copy
import os
from contextlib import ExitStack
from typing import Any

import torch

from shardwright.checkpoint import background, folder, restore, series
from shardwright.checkpoint.alone import refuse_inside_unsharded
from shardwright.checkpoint.apart import supplement_path
from shardwright.checkpoint.codec import package_of
from shardwright.checkpoint.objects import STATEFUL_KINDS, by_kind, require_same_call
from shardwright.checkpoint.reader import Checkpoint, open_checkpoint, well_formed
from shardwright.distributed import rng
from shardwright.distributed.batch_groups import job_mesh, share_streams
from shardwright.distributed.control import digest
from shardwright.distributed.world import World, current_world
from shardwright.errors import ShardwrightError
from shardwright.log import logger, warn


def load(path: str | os.PathLike[str], *objects: Any, missing_ok: bool = False) -> Any:
    """Restores the objects from a checkpoint, or from the newest one in a folder. Every rank calls it.

    The engine, the mesh and the number of ranks may differ from those that saved it.

    Args:
        path: A checkpoint's folder, or a folder of checkpoints.
        *objects: Some or all of what was saved. Objects are matched by their kind and their order.
        missing_ok: Whether finding no checkpoint is an answer, and not an error.

    Returns:
        The `extras` of the save (`{}` if there were none), or `None` if nothing is there and `missing_ok` is set.

    Example:
        extras = sw.load("run", model, opt, loader, missing_ok=True)
    """
    refuse_inside_unsharded("load()")
    with current_world().control.propagating_errors("load()"):
        kinds = by_kind(objects, "load()")
    return load_kinds(path, kinds, missing_ok)


@torch.no_grad()
def load_kinds(path: str | os.PathLike[str], kinds: dict[str, list[Any]], missing_ok: bool) -> Any:
    """Loads objects that are sorted by kind already. A model or a stateful object that is None is passed over."""
    world = current_world()
    with world.control.propagating_errors("load()"):
        background.wait()
        asked = folder.absolute(path)
        found = folder.find(asked) if world.is_main else None
    require_same_call("load()", {"the path": str(asked)}, kinds, world.control)
    if (found := world.control.broadcast(found)) is None:
        if missing_ok:
            return None
        raise folder.absent(asked, "Check the path; pass missing_ok=True if the run may be starting afresh.")

    with world.control.propagating_errors("load()"), well_formed(found):
        checkpoint = open_checkpoint(found)
        changes = _plan_changes(checkpoint, kinds, world)
        supplement = _supplement_to(checkpoint, world)
        own = _counterpart(checkpoint.content, world)
        states = _object_states(supplement or checkpoint, kinds, own, world)
        random = _rank_state(supplement or checkpoint, "random", own)
        extras = checkpoint.value(checkpoint.content["extras"])
    # Only its own `load_state_dict` can tell whether an object takes its state, so these go first and can be undone.
    with ExitStack() as undo:
        with world.control.propagating_errors("load()"):
            for thing, state in states:
                earlier = copy.deepcopy(thing.state_dict())
                undo.callback(thing.load_state_dict, earlier)
                thing.load_state_dict(restore.sharded_like(earlier, state))
        undo.pop_all()
    with world.control.propagating_errors("load()"):
        for change in changes:
            change()
    took_no_part = own is not None and "apart" in checkpoint.content and not (world.is_main or supplement)
    if not took_no_part:  # such a rank keeps the random state that it has, as under accelerate
        rng.seed_everything(digest((random["torch"].tolist(), world.data_rank, world.data_size)))
        if own is not None:
            rng.restore(random, world.device)
    share_streams(job_mesh(world), "load()")
    if world.is_main:
        series.note_resumed(kinds["model"], found, checkpoint.content)
        logger.info("shardwright: loaded %s", found)
    return extras


def _counterpart(content: dict[str, Any], world: World) -> int | None:
    """Returns the rank that saved in this one's place, or None if the data was split into another number of shares."""
    ranks, group_size = content.get("apart", content)["ranks"], content.get("batch_group_size", 1)
    if ranks // group_size != world.data_size:
        return None
    if ranks == world.size:
        return world.rank
    return None if "apart" in content else world.data_rank * group_size


def _supplement_to(checkpoint: Checkpoint, world: World) -> Checkpoint | None:
    """Returns what this rank has added to a checkpoint that the main rank saved without waiting for it."""
    apart = checkpoint.content.get("apart")
    if not apart or _counterpart(checkpoint.content, world) is None:
        return None
    path = supplement_path(checkpoint.path, world.rank, apart["stamp"])
    return open_checkpoint(path) if (path / folder.MANIFEST).is_file() else None


def _plan_changes(checkpoint: Checkpoint, kinds: dict[str, list[Any]], world: World) -> list[restore.Change]:
    content = checkpoint.content
    for rank in range(world.rank, len(content["files"]), world.size):
        checkpoint.verify_file(rank)
    for kind, things in kinds.items():
        if len(things) > len(saved := content["classes"][kind]):
            raise ShardwrightError(
                f"load() was given {len(things)} of the kind {kind!r} ({type(things[-1]).__name__}), "
                f"and {checkpoint.path} holds {len(saved)}.",
                "Leave out what was not saved.",
            )
    for then, thing in zip(content["classes"]["scheduler"], kinds["scheduler"], strict=False):
        if then != type(thing).__name__:
            raise ShardwrightError(
                f"the scheduler in {checkpoint.path} is a {then}, not a {type(thing).__name__}.",
                "Leave it out of load().",
            )
    changes, models = [], [model for model in kinds["model"] if model is not None]
    for i, model in enumerate(kinds["model"]):
        if model is not None:
            changes += restore.model(checkpoint, f"model {i}", content["model"][i], model)
    for i, ema in enumerate(kinds["EMA"]):
        changes += restore.ema(checkpoint, f"EMA {i}", content["EMA"][i], ema)
    for i, optimizer in enumerate(kinds["optimizer"]):
        changes += restore.optimizer(checkpoint, f"optimizer {i}", content["optimizer"][i], optimizer, models)
    return changes


def _object_states(
    checkpoint: Checkpoint, kinds: dict[str, list[Any]], own: int | None, world: World
) -> list[tuple[Any, Any]]:
    states, content = [], checkpoint.content
    for kind in STATEFUL_KINDS:
        for index, thing in enumerate(kinds[kind]):
            if thing is None:
                continue
            name = f"{kind} {index}"
            states.append((thing, _rank_state(checkpoint, name, own, package_of(thing))))
            if kind != "loader" and own is None and name in content["differ_by_rank"] and world.is_main:
                warn(f"the {type(thing).__name__} had another state on each rank. All ranks now get rank 0's.")
    return states


def _rank_state(checkpoint: Checkpoint, name: str, own: int | None, package: str = "") -> Any:
    """Returns what rank `own` has saved under the name, or rank 0's if there is none or all had the same."""
    rank = own if own is not None and name in checkpoint.content["differ_by_rank"] else 0
    return checkpoint.rank_state(rank, name, package)
