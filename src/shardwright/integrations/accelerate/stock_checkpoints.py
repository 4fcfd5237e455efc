"""Reads the unsharded checkpoints that accelerate itself has saved."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from accelerate import utils

from shardwright._compat.accelerate_checkpoints import good_steps_in, registry_of
from shardwright.checkpoint.records import model_tensors, optimizer_tensors
from shardwright.distributed import rng
from shardwright.distributed.batch_groups import job_mesh, share_streams
from shardwright.distributed.control import digest
from shardwright.distributed.world import current_world
from shardwright.engines.boundary import engine_of
from shardwright.engines.contents import survey_prepared
from shardwright.errors import ShardwrightError, listing
from shardwright.loading.files import open_weights


def is_stateful(loader: Any) -> bool:
    return getattr(loader, "use_stateful_dataloader", False)


def load_stock(
    accelerator: Any, path: Path, models: list[Any], settings: dict[str, Any], strict: bool, without: Collection[str]
) -> None:
    """Loads the folder, but for the kinds of object in `without`. `settings` are keywords for `torch.load`."""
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
        if "optimizer" not in without:
            for index, wrapper in enumerate(registry.optimizers):
                states.append((wrapper, _by_position(read("optimizer.bin", index), wrapper.optimizer)))
        if "scheduler" not in without:
            states += [(thing, read("scheduler.bin", index)) for index, thing in enumerate(registry.schedulers)]
        states += [(thing, read(f"custom_checkpoint_{i}.pkl")) for i, thing in enumerate(registry.custom_objects)]
        for index, loader in enumerate(registry.loaders):
            if is_stateful(loader):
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
    share_streams(job_mesh(world), "load_state()")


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
