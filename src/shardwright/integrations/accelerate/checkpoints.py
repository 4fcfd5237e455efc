"""`save_state` and `load_state`: our checkpoints under accelerate's conventions.

| | who must call `save_state` | the checkpoint is whole |
|---|---|---|
| weights are sharded, or checkpoints are named automatically | every rank | on return |
| nothing is sharded | the main rank | on return |
| only optimizer state is, and there are save hooks | the main rank | if it called alone, when the ranks next meet |
| the same without hooks | every rank | on return |
"""

import re
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

from shardwright._compat.accelerate_checkpoints import Registry, registry_of
from shardwright.checkpoint import apart, folder
from shardwright.checkpoint.load import load_kinds
from shardwright.checkpoint.objects import by_kind
from shardwright.checkpoint.save import save
from shardwright.distributed import rng
from shardwright.distributed.attendance import Errand, all_attend
from shardwright.distributed.world import current_world
from shardwright.engines.full_tensors import holds_shards
from shardwright.errors import ShardwrightError
from shardwright.integrations.accelerate.meetings import Meetings, shards_optimizer_state
from shardwright.integrations.accelerate.settings import report_idle
from shardwright.integrations.accelerate.stock_checkpoints import is_stateful, load_stock

_NUMBERED = re.compile(r"checkpoint_(\d+)")
_EVERY_RANK = (
    "Every rank must call save_state() where weights or optimizer state are sharded, and with automatic checkpoint "
    "naming, as under accelerate. Take it out of `if accelerator.is_main_process:`."
)


class _Registered:
    """Stands for an object that is to be saved by its `state_dict` alone, whatever its class is."""

    def __init__(self, thing: Any) -> None:
        self.state_dict, self.load_state_dict = thing.state_dict, thing.load_state_dict


class _NothingThere(ShardwrightError, ValueError):
    """A refusal that is also a ValueError, since scripts catch accelerate's to start afresh."""

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardwrightError, self.args  # pickle finds a class by the name that it shows


_NothingThere.__module__ = ShardwrightError.__module__
_NothingThere.__name__ = _NothingThere.__qualname__ = ShardwrightError.__name__


def _objects(registry: Registry) -> list[Any]:
    loaders = [loader for loader in registry.loaders if is_stateful(loader)]
    others = map(_Registered, (*registry.schedulers, *loaders, *registry.custom_objects))
    return [*registry.models, *(wrapper.optimizer for wrapper in registry.optimizers), *others]


def _numbered(accelerator: Any) -> dict[int, Path]:
    paths = Path(accelerator.project_dir, "checkpoints").glob("checkpoint_*")
    return dict(sorted((int(found[1]), path) for path in paths if (found := _NUMBERED.fullmatch(path.name))))


def _has_whole_weights(registry: Registry) -> bool:
    return not any(map(holds_shards, registry.models))


def needs_every_rank(accelerator: Any) -> bool:
    """Whether `save_state` would wait for all ranks if it were called now."""
    registry = registry_of(accelerator)
    if accelerator.project_configuration.automatic_checkpoint_naming or not _has_whole_weights(registry):
        return True
    return shards_optimizer_state(registry) and not accelerator._meetings.before_each_step


def save_state(accelerator: Any, output_dir: Any, trainable_only: bool) -> Path:
    control, meetings = current_world().control, accelerator._meetings
    if control.size == 1 or needs_every_rank(accelerator):
        is_together = True
    else:
        is_together = shards_optimizer_state(registry_of(accelerator)) and all_attend(control, "save_state()")
    if is_together:
        meetings.meet("save_state()", _EVERY_RANK)
        path = _save_together(accelerator, output_dir, trainable_only)
    else:
        path = _make_folder(output_dir)
        _save_apart(accelerator, path, trainable_only, meetings)
    accelerator.project_configuration.iteration += 1
    return path


def _make_folder(output_dir: Any) -> Path:
    if output_dir is None:
        raise ShardwrightError("save_state() has no folder.", "Pass one, or turn on automatic_checkpoint_naming.")
    Path(output_dir).expanduser().mkdir(parents=True, exist_ok=True)
    return Path(output_dir).expanduser()


def _run_save_hooks(registry: Registry, path: Path) -> bool:
    """Returns whether the hooks have taken all weights off their list, having stored what they want of them."""
    if not registry.save_hooks:
        return False
    weights = [model.state_dict() for model in registry.models] if _has_whole_weights(registry) else []
    had_weights = bool(weights)
    for hook in registry.save_hooks:
        hook(list(registry.models), weights, str(path))
    return had_weights and not weights


def _save_together(accelerator: Any, output_dir: Any, trainable_only: bool) -> Path:
    project, world, registry = accelerator.project_configuration, current_world(), registry_of(accelerator)
    with world.control.propagating_errors("save_state()"):
        if project.automatic_checkpoint_naming:
            output_dir = Path(accelerator.project_dir, "checkpoints", f"checkpoint_{project.iteration}")
            if _is_finished(output_dir):
                raise ShardwrightError(f"{output_dir} exists already.", "Set project_configuration.iteration past it.")
        path = _make_folder(output_dir)
    taken = world.control.broadcast(_run_save_hooks(registry, path))
    save(path, *_objects(registry), extras={"step": accelerator.step}, trainable_only=trainable_only or taken)
    with world.control.propagating_errors("save_state()"):
        if project.automatic_checkpoint_naming and project.total_limit and world.is_main:
            others = [other for other in _numbered(accelerator).values() if other != path]
            for old in others[: max(len(others) + 1 - project.total_limit, 0)]:
                shutil.rmtree(old)
    return path


def _save_apart(accelerator: Any, path: Path, trainable_only: bool, meetings: Meetings) -> None:
    """The main rank waits for nobody. Another rank that calls waits for it, to return with the checkpoint whole."""
    world, registry = current_world(), registry_of(accelerator)
    target, kinds = folder.absolute(path), by_kind(_objects(registry), "save_state()")
    is_deferred, stamp, errand = shards_optimizer_state(registry), meetings.stamp(), Errand(world.control)

    def on_main() -> str:
        taken = _run_save_hooks(registry, path)
        snapshot = apart.collect_on_main(
            target, kinds, {"step": accelerator.step}, trainable_only or taken, stamp, is_deferred
        )
        if is_deferred:
            meetings.defer(snapshot)
        else:
            apart.write_alone(snapshot)
        return str(target)

    if world.is_main:
        errand.run(on_main)
        return
    _run_save_hooks(registry, path)
    apart.save_supplement(target, kinds, stamp)
    if not is_deferred and errand.result("save_state()") == str(target):
        apart.remove_older_supplements(target, stamp)


def _is_finished(path: Path) -> bool:
    return (path / folder.MANIFEST).exists() or (path / "random_states_0.pkl").exists()


def load_state(
    accelerator: Any, input_dir: Any, settings: dict[str, Any], strict: bool, without: Collection[str]
) -> None:
    """Restores all but the kinds of object in `without`."""
    accelerator._meetings.meet("load_state()")
    path, registry, device = _find(accelerator, input_dir), registry_of(accelerator), current_world().device
    if _has_whole_weights(registry):
        left = list(registry.models)
        for hook in registry.load_hooks:
            hook(left, str(path))
        _load(accelerator, path, left, settings, strict, without)
        return
    # accelerate loads sharded models itself, and then gives the hooks none.
    _load(accelerator, path, registry.models, settings, strict, without)
    streams = rng.capture(device)
    for hook in registry.load_hooks:
        hook([], str(path))
    rng.restore(streams, device)


def _find(accelerator: Any, input_dir: Any) -> Path:
    project = accelerator.project_configuration
    if input_dir is None and project.automatic_checkpoint_naming:
        finished = {number: path for number, path in _numbered(accelerator).items() if _is_finished(path)}
        if finished:
            input_dir, project.iteration = finished[max(finished)], max(project.iteration, max(finished) + 1)
    if input_dir is None or not Path(input_dir).expanduser().is_dir():
        raise _NothingThere(f"load_state() finds no checkpoint folder ({input_dir}).", "Check the path.")
    return Path(input_dir).expanduser()


def _load(
    accelerator: Any, path: Path, models: list[Any], settings: dict[str, Any], strict: bool, without: Collection[str]
) -> None:
    if not (path / folder.MANIFEST).exists():
        load_stock(accelerator, path, models, settings, strict, without)
        return
    report_idle("load_state() of a shardwright checkpoint", {"load_kwargs": bool(settings), "strict=False": not strict})
    registry = registry_of(accelerator)
    kinds = by_kind(_objects(registry), "load_state()")
    kinds["model"] = [model if any(model is other for other in models) else None for model in registry.models]
    if "optimizer" in without:
        kinds["optimizer"] = []
    if "scheduler" in without:  # they are the first of the other objects
        kinds["other object"][: len(registry.schedulers)] = [None] * len(registry.schedulers)
    accelerator.step = load_kinds(path, kinds, missing_ok=False).get("step", 0)
