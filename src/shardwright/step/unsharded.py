"""`unsharded`: the way to use a prepared model as an ordinary one."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

import torch
from torch import nn

from shardwright._compat.autograd import in_backward
from shardwright.distributed.batch_groups import job_mesh, share_streams
from shardwright.engines.base import Engine, all_engines
from shardwright.engines.boundary import boundary_of
from shardwright.engines.whole.block import Block, meet, open_blocks
from shardwright.engines.whole.loose import Visit, plain_tensors
from shardwright.engines.whole.suspension import infos_in
from shardwright.errors import ShardwrightError
from shardwright.log import warn
from shardwright.step import backward
from shardwright.step.changes import adopt_new_parameters
from shardwright.transforms.wrappers import unwrap

Model = TypeVar("Model", bound=nn.Module)


def unsharded(model: Model, device: torch.device | str | int | None = None) -> AbstractContextManager[Model]:
    """Gives a prepared model ordinary, whole parameters for the length of a block. Every rank enters it.

    Inside it any one rank may run, copy, merge or save the model alone, for as long as it likes. At its end all ranks
    get rank 0's values. Where weights are not sharded, nothing is copied or sent unless one was edited.

    Args:
        model: A prepared model, or a part of one.
        device: Where the model is inside the block. By default, on this rank's device.

    Returns:
        A context manager, which gives the model itself.

    Example:
        with sw.unsharded(model, device="cpu"):
            if sw.world().is_main:
                model.merge_and_unload().save_pretrained("merged")
    """
    if not isinstance(model, nn.Module):
        raise ShardwrightError(f"unsharded() takes a model, not a {type(model).__name__}.")
    return _unsharded(model, None if device is None else _usable(device))


@contextmanager
def _unsharded(model: Model, device: torch.device | None) -> Iterator[Model]:
    part = unwrap(model)
    engines = _engines_of(part)
    if outer := [block for block in open_blocks if _overlaps(block, part, engines)]:
        _widen(outer, part, engines, device)
        yield model
        return
    moves = device is not None and any(param.device != device for param in part.parameters())
    shards = any(engine.capabilities.shards_params for engine in engines)
    if not engines or not (moves or shards or engines[0].mesh.job.size > 1):
        with _on_device(part, device):
            yield model
        return

    mesh = engines[0].mesh
    block = Block(mesh, device, suspends=moves or shards)
    if block.suspension:
        _refuse_inside_a_pass(engines)
    meet(mesh, part)
    backward.recover()
    for engine in engines:
        if boundary_of(engine.module) and engine.contents.have_changed():
            adopt_new_parameters(engine)
    open_blocks.append(block)
    try:
        with _outside_autograd():
            block.add(part, _engines_of(part))
        try:
            yield model
        except Exception:  # it stays on its rank, and what was edited before it stays edited, as in plain PyTorch
            with _outside_autograd():
                _end_quietly(block)
            raise
        with _outside_autograd():
            block.end()
        share_streams(job_mesh(mesh.world), "the end of sw.unsharded()")  # one rank may have sampled alone
    finally:
        open_blocks.remove(block)
        with _outside_autograd():
            block.resume()


def _end_quietly(block: Block) -> None:
    """Ends a block that raised. A refusal would hide the script's own error, which is the likelier cause."""
    try:
        block.end()
    except ShardwrightError as error:
        warn(str(error))


def _engines_of(part: nn.Module) -> list[Engine]:
    """Returns the engines of the part's parameters, and of the models that it is in or that are in it."""
    infos = infos_in(part)
    engines = [info.engine for info in infos]
    engines += [adopter for info in infos if info.engine.adopter and (adopter := info.engine.adopter())]
    modules = set(part.modules())
    engines += [engine for engine in list(all_engines) if engine.module in modules]
    return list(dict.fromkeys(engines))


def _overlaps(block: Block, part: nn.Module, engines: list[Engine]) -> bool:
    return part in block.structure.numbers or any(engine in block.engines for engine in engines)


def _widen(outer: list[Block], part: nn.Module, engines: list[Engine], device: torch.device | None) -> None:
    """A nested block adds to the open one whatever that lacks, and ends with it."""
    if device is not None and any(device != (block.device or block.mesh.device) for block in outer):
        raise ShardwrightError(
            f"sw.unsharded(device={str(device)!r}) was entered inside a block that has the model on another device.",
            "Pass the device to the outer block.",
        )
    if all(any(info in block.weights for block in outer) for info in infos_in(part)):
        return
    block = outer[0]
    if len(outer) > 1 or (not block.suspension and any(engine.capabilities.shards_params for engine in engines)):
        raise ShardwrightError(
            "sw.unsharded() was given several models, of which some are in another such block already.",
            "Enter one block for all of them, or one for each.",
        )
    meet(block.mesh, part)
    with _outside_autograd():
        block.add(part, engines)


def _refuse_inside_a_pass(engines: list[Engine]) -> None:
    boundaries = (boundary_of(engine.module) for engine in engines)
    if in_backward() or any(boundary is not None and boundary.inside for boundary in boundaries):
        raise ShardwrightError(
            "sw.unsharded() cannot be entered while the model runs: in its forward, a method that is given a tensor, "
            "or a backward pass.",
            "Enter it in the loop, around the call.",
        )


@contextmanager
def _outside_autograd() -> Iterator[None]:
    """Parameters that are made under `inference_mode` could count no edits."""
    with torch.inference_mode(False), torch.no_grad():
        yield


@contextmanager
def _on_device(model: nn.Module, device: torch.device | None) -> Iterator[None]:
    """Serves a model that has nothing to gather or to agree on."""
    visit = Visit()
    try:
        if device is not None:
            with _outside_autograd():
                visit.move([*model.parameters(), *plain_tensors(model)], device)
        yield
    finally:
        with _outside_autograd():
            visit.end()


def _usable(device: torch.device | str | int) -> torch.device:
    """Returns the device with its index, as tensors name it."""
    try:
        found = torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise ShardwrightError(
            f"unsharded() cannot use device={device!r} ({str(error).splitlines()[0]}).", "Pass 'cpu', or leave it out."
        ) from error
    if found.type == "meta":
        raise ShardwrightError("unsharded() cannot use device='meta', which holds no values.", "Pass 'cpu'.")
    return found
