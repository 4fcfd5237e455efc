"""`save_state` and `load_state`: our checkpoints under accelerate's conventions, and reading accelerate's own."""

import re
import shutil
from pathlib import Path
from typing import Any

import torch
from accelerate import utils

from shardwright._compat.accelerate_checkpoints import Registry, good_steps_in, registry_of
from shardwright.checkpoint import folder
from shardwright.checkpoint.load import load_kinds
from shardwright.checkpoint.objects import by_kind
from shardwright.checkpoint.records import model_tensors, optimizer_tensors
from shardwright.checkpoint.save import save
from shardwright.distributed import rng
from shardwright.distributed.control import digest
from shardwright.distributed.world import current_world
from shardwright.engines.boundary import engine_of, has_sharded_weights
from shardwright.engines.contents import survey_prepared
from shardwright.errors import ShardwrightError, listing
from shardwright.loading.files import open_weights

_NUMBERED = re.compile(r"checkpoint_(\d+)")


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
    loaders = [loader for loader in registry.loaders if _is_stateful(loader)]
    others = map(_Registered, (*registry.schedulers, *loaders, *registry.custom_objects))
    return [*registry.models, *(wrapper.optimizer for wrapper in registry.optimizers), *others]


def _is_stateful(loader: Any) -> bool:
    return getattr(loader, "use_stateful_dataloader", False)


def _numbered(accelerator: Any) -> dict[int, Path]:
    paths = Path(accelerator.project_dir, "checkpoints").glob("checkpoint_*")
    return dict(sorted((int(found[1]), path) for path in paths if (found := _NUMBERED.fullmatch(path.name))))


def save_state(accelerator: Any, output_dir: Any) -> Path:
    project, world = accelerator.project_configuration, current_world()
    with world.control.propagating_errors("save_state()"):
        if project.automatic_checkpoint_naming:
            output_dir = Path(accelerator.project_dir, "checkpoints", f"checkpoint_{project.iteration}")
            if _is_finished(output_dir):
                raise ShardwrightError(f"{output_dir} exists already.", "Set project_configuration.iteration past it.")
        if output_dir is None:
            raise ShardwrightError("save_state() has no folder.", "Pass one, or turn on automatic_checkpoint_naming.")
        Path(output_dir).mkdir(parents=True, exist_ok=True)
    registry = registry_of(accelerator)
    unsharded = [model for model in registry.models if registry.save_hooks and not has_sharded_weights(model)]
    weights = [model.state_dict() for model in unsharded]
    for hook in registry.save_hooks:
        hook(list(registry.models), weights, str(output_dir))
    # Hooks that took every model away have stored what they want of them, so frozen weights are left out.
    taken = world.control.broadcast(bool(unsharded) and not weights)
    save(output_dir, *_objects(registry), extras={"step": accelerator.step}, trainable_only=taken)
    with world.control.propagating_errors("save_state()"):
        if project.automatic_checkpoint_naming and project.total_limit and world.is_main:
            others = [path for path in _numbered(accelerator).values() if path != output_dir]
            for old in others[: max(len(others) + 1 - project.total_limit, 0)]:
                shutil.rmtree(old)
    project.iteration += 1
    return Path(output_dir)


def _is_finished(path: Path) -> bool:
    return (path / folder.MANIFEST).exists() or (path / "random_states_0.pkl").exists()


def load_state(accelerator: Any, input_dir: Any, settings: dict[str, Any], strict: bool) -> None:
    project = accelerator.project_configuration
    if input_dir is None and project.automatic_checkpoint_naming:
        finished = {number: path for number, path in _numbered(accelerator).items() if _is_finished(path)}
        if finished:
            input_dir, project.iteration = finished[max(finished)], max(project.iteration, max(finished) + 1)
    if input_dir is None or not Path(input_dir).expanduser().is_dir():
        raise _NothingThere(f"load_state() finds no checkpoint folder ({input_dir}).", "Check the path.")
    path, registry = Path(input_dir).expanduser(), registry_of(accelerator)
    models = list(registry.models)
    for hook in registry.load_hooks:
        hook(models, str(path))
    left = [model if any(model is other for other in models) else None for model in registry.models]
    if (path / folder.MANIFEST).exists():
        kinds = by_kind(_objects(registry), "load_state()") | {"model": left}
        accelerator.step = load_kinds(path, kinds, missing_ok=False).get("step", 0)
    else:
        _load_accelerates(accelerator, path, models, settings, strict)


def _load_accelerates(accelerator: Any, path: Path, models: list[Any], settings: dict[str, Any], strict: bool) -> None:
    """Loads a folder that accelerate itself has saved."""
    world, registry = current_world(), registry_of(accelerator)

    def read(name: str, index: int = 0) -> Any:
        file = path / (name.replace(".", f"_{index}.") if index else name)
        try:
            return utils.load(file, map_location="cpu", **settings)
        except Exception as error:
            raise ShardwrightError(
                f"{file} cannot be read safely ({type(error).__name__}: {error}).",
                "If it holds a class that you trust, allow it with torch.serialization.add_safe_globals([...]).",
            ) from error

    with world.control.propagating_errors("load_state()"):
        states = [(model, _weights(path, index, model, strict)) for index, model in enumerate(models)]
        for index, wrapper in enumerate(registry.optimizers):
            states.append((wrapper, _by_position(read("optimizer.bin", index), wrapper.optimizer)))
        states += [(thing, read("scheduler.bin", index)) for index, thing in enumerate(registry.schedulers)]
        states += [(thing, read(f"custom_checkpoint_{i}.pkl")) for i, thing in enumerate(registry.custom_objects)]
        for index, loader in enumerate(registry.loaders):
            if _is_stateful(loader):
                states.append((loader, read("dl_state_dict.bin", index)))
        scale = read("scaler.pt") if accelerator.scaler and (path / "scaler.pt").exists() else None
        own = (path / f"random_states_{world.rank}.pkl").exists()
        random = read(f"random_states_{world.rank if own else 0}.pkl")
    for thing, state in states:
        if isinstance(thing, torch.nn.Module):
            thing.load_state_dict(state, strict=False)
        else:
            thing.load_state_dict(state)
    if scale:
        accelerator.scaler.scale, accelerator.scaler.good_steps = scale["scale"], good_steps_in(scale)
    accelerator.step = random.get("step", 0)
    rng.seed_everything(digest((random["torch_manual_seed"].tolist(), world.rank)))
    if own:
        names = {"python": "random_state", "numpy": "numpy_random_seed", "torch": "torch_manual_seed"}
        streams = {ours: random[theirs] for ours, theirs in names.items()}
        if (device := random.get(f"torch_{world.device.type}_manual_seed")) is not None:
            streams[world.device.type] = (
                device[(world.device.index or 0) % len(device)] if isinstance(device, list) else device
            )
        rng.restore(streams, world.device)


def _weights(path: Path, index: int, model: Any, strict: bool) -> dict[str, torch.Tensor]:
    names = ("model{}.safetensors", "pytorch_model{}.bin", "pytorch_model_fsdp{}.bin")
    file = next(filter(Path.is_file, (path / name.format(f"_{index}" if index else "") for name in names)), None)
    if file is None:
        raise ShardwrightError(
            f"{path} holds neither a checkpoint of ours nor an unsharded one of accelerate's.",
            "Merge a sharded one first (accelerate merge-weights, or zero_to_fp32.py) and pass it as weights=.",
        )
    stored, visible, bad = open_weights(str(file)), set(_registered_keys(model)), []
    for info, keys in model_tensors(model).items():
        key = next((key for key in keys if key in stored), None)  # ties are stored once
        misshapen = key is not None and stored[key].shape != info.shape
        if misshapen or (key is None and strict and keys[0] in visible):
            bad.append(keys[0])
    if bad:
        raise ShardwrightError(f"{file} does not match the model at {listing(bad)}.", "Build the model as it was.")
    return {key: value.read() for key, value in stored.items()}


def _registered_keys(model: Any) -> list[str]:
    """Returns the keys that accelerate would have saved: it does not see hidden parameters."""
    engine = engine_of(model)
    found = survey_prepared(engine.module) if engine else []
    return [key for each in found if not each.hidden for key in each.fqns]


def _by_position(state: dict[str, Any], optimizer: Any) -> dict[str, Any]:
    """Returns the state with its groups in the optimizer's order. Under FSDP, accelerate stores it by name."""
    if not any(isinstance(key, str) for group in state["param_groups"] for key in group["params"]):
        return state
    names = iter(optimizer_tensors(optimizer, [])[0])
    orders = [[next(names) for _ in group["params"]] for group in optimizer.param_groups]
    groups = [{**saved, "params": order} for saved, order in zip(state["param_groups"], orders, strict=True)]
    return {"state": state["state"], "param_groups": groups}
