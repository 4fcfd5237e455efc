"""Restores models, optimizers and averages. Each function checks and verifies, and returns the changes to make."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwright.checkpoint import four_bit, records
from shardwright.checkpoint.codec import decode, dtype_named, package_of
from shardwright.checkpoint.reader import Checkpoint
from shardwright.errors import ShardwrightError, listing
from shardwright.nested import is_dtensor, local_tensor, map_tensors, tensors_in
from shardwright.planning.tensor_info import TensorInfo
from shardwright.step.ema import EMA
from shardwright.step.optim_shards import conform, state_device
from shardwright.step.optimizer import state_placement, stepper_of
from shardwright.transforms.optimizer_state import follow, recast
from shardwright.transforms.wrappers import device_of

Change = Callable[[], None]
_OF_THIS_RUN = ("params", "param_names", "foreach", "fused", "capturable")  # how a group is stepped, not to where


def _require_match(what: str, checkpoint: Checkpoint, problems: Mapping[str, Collection[str]]) -> None:
    if any(problems.values()):
        raise ShardwrightError(
            f"the checkpoint {checkpoint.path} does not match the {what}.",
            *(f"{problem}: {listing(sorted(keys))}." for problem, keys in problems.items() if keys),
            f"Build the {what} as it was when it was saved, or leave it out of load().",
        )


def _misshapen(checkpoint: Checkpoint, infos: Mapping[str, TensorInfo]) -> list[str]:
    """Describes the tensors whose stored shape differs. `infos` are by stored name."""
    return [
        f"{name.partition('/')[2]} ({checkpoint.shape(name)} in the checkpoint, {tuple(info.shape)} here)"
        for name, info in infos.items()
        if checkpoint.shape(name) != info.shape
    ]


def _fill(
    checkpoint: Checkpoint,
    infos: Mapping[str, TensorInfo],
    shard_of: Callable[[TensorInfo], torch.Tensor] = records.local_shard,
) -> Change:
    for name, info in infos.items():
        checkpoint.verify(name, info.spec)

    def change() -> None:
        with ExitStack() as stack:
            for engine in dict.fromkeys(info.engine for info in infos.values() if records.is_prepared(info)):
                stack.enter_context(engine.editing())
            for name, info in infos.items():
                checkpoint.read_into(shard_of(info), name, info.spec)

    return change


def model(checkpoint: Checkpoint, name: str, entry: dict[str, Any], module: nn.Module) -> list[Change]:
    stored = {key: f"{name}/{keys[0]}" for keys in entry["keys"] for key in keys}
    tensors = records.tensors_at_prepare(module) if checkpoint.at_prepare else records.model_tensors(module)
    infos, empty = {keys[0]: info for info, keys in tensors.items()}, records.empty_buffers(module)
    late = {key: checkpoint.full_tensor(stored[key]) for key in empty.keys() & stored.keys()}
    found = {stored[key]: info for key, info in infos.items() if key in stored}
    problems: dict[str, Collection[str]] = {
        "Not in the checkpoint": [k for k, info in infos.items() if k not in stored and _is_needed(checkpoint, info)],
        "Not in the model": stored.keys() - {key for keys in tensors.values() for key in keys} - late.keys(),
        "Of another shape": _misshapen(checkpoint, found),
        "Tied otherwise": [key for key, info in infos.items() if key in stored and found[stored[key]] is not info],
    }
    _require_match("model", checkpoint, problems)
    extra, owners = checkpoint.value(entry["extra_state"]), records.with_extra_state(module)

    def set_extra_state() -> None:
        for key in extra.keys() & owners.keys():
            owners[key].set_extra_state(extra[key])

    def set_late_buffers() -> None:
        for key, value in late.items():
            setattr(*empty[key], value.to(device_of(module)))

    set_quantized = four_bit.restore(checkpoint, name, entry.get("four_bit", {}), module)
    return [_fill(checkpoint, found), set_quantized, set_late_buffers, set_extra_state]


def _is_needed(checkpoint: Checkpoint, info: TensorInfo) -> bool:
    if not checkpoint.content["trainable_only"]:
        return True
    return info.trains if checkpoint.at_prepare and records.is_prepared(info) else records.is_trainable(info)


def ema(checkpoint: Checkpoint, name: str, entry: dict[str, Any], average: EMA) -> list[Change]:
    average._require_own_weights("load()")
    infos, stored = {info.fqn: info for info in average._averages}, set(entry["keys"])
    found = {f"{name}/{key}": info for key, info in infos.items() if key in stored}
    problems: dict[str, Collection[str]] = {
        "Averaged in only one": stored ^ infos.keys(),
        "Of another shape": _misshapen(checkpoint, found),
    }
    _require_match("EMA", checkpoint, problems)
    return [_fill(checkpoint, found, average._averages.__getitem__), lambda: setattr(average, "decay", entry["decay"])]


def sharded_like(present: Any, state: Any) -> Any:
    """Returns an object's stored state, with shards of its full tensors where the object holds DTensors now."""
    templates, stored = tensors_in(present), tensors_in(state)
    if not any(map(is_dtensor, templates)) or [t.shape for t in templates] != [t.shape for t in stored]:
        return state
    from torch.distributed.tensor import distribute_tensor

    remaining: Any = iter(templates)

    def shard(full: torch.Tensor) -> torch.Tensor:
        template = next(remaining)
        if not is_dtensor(template):
            return full
        result = template.detach().clone()
        if layout := getattr(template, "shard_layout", None):
            mine = layout.spec.select(full)
        else:
            mine = distribute_tensor(full, template.device_mesh, template.placements, src_data_rank=None)
        local_tensor(result).copy_(local_tensor(mine))
        return result

    return map_tensors(state, shard)


def optimizer(checkpoint: Checkpoint, name: str, entry: Any, target: Optimizer, models: list[Any]) -> list[Change]:
    infos, outside_keys = records.optimizer_tensors(target, models, checkpoint.at_prepare)
    group_numbers, package = _match_groups(checkpoint, entry, target, infos), package_of(target)
    outside = {f"{name}/{key}": infos[key] for key in outside_keys}
    _require_match("optimizer", checkpoint, {"Of another shape": _misshapen(checkpoint, outside)})
    with state_placement(target):
        stepped = {key: state for key, state in entry["state"].items() if records.optim_shard(infos[key]) is not None}
        for key, state in stepped.items():
            decode(state["values"], partial(_verify_state, checkpoint, infos[key]), package)
    settings, common = checkpoint.value(entry["settings"], package), checkpoint.value(entry["common"], package)

    def read_state() -> None:
        target.state = defaultdict(dict, common)  # frees the old state first
        for key, state in stepped.items():
            info, group = infos[key], target.param_groups[group_numbers[key]]
            values = decode(state["values"], partial(_read_state, checkpoint, info), package)
            values = recast(values, dtype_named(state["dtype"]), info.tensor.dtype)
            target.state[info.tensor] = follow(values, _state_device(info), info.tensor.dtype, group)
        conform(target)

    def change() -> None:
        with state_placement(target):
            read_state()
        for group, saved in zip(target.param_groups, settings, strict=True):
            for setting, value in saved.items():
                if isinstance(group.get(setting), torch.Tensor) and isinstance(value, torch.Tensor):
                    group[setting].copy_(value)
                elif setting not in _OF_THIS_RUN:
                    group[setting] = value
        if stepper := stepper_of(target):
            stepper.resume(entry["steps"], entry["loss_scale"])

    return [_fill(checkpoint, outside), change]


def _match_groups(
    checkpoint: Checkpoint, entry: dict[str, Any], target: Optimizer, infos: dict[str, TensorInfo]
) -> dict[str, int]:
    """Returns the number of each parameter's group, or refuses an optimizer that is not the one that was saved."""
    keys = {id(info.tensor): key for key, info in infos.items()}
    now = {keys[id(param)]: number for number, group in enumerate(target.param_groups) for param in group["params"]}
    then = {key: number for number, group in enumerate(entry["groups"]) for key in group}
    problems: dict[str, Collection[str]] = {}
    if entry["class"] != type(target).__name__:
        problems["Its class was"] = [entry["class"]]
    if len(entry["groups"]) != len(target.param_groups):
        problems["Its number of groups was"] = [str(len(entry["groups"]))]
    problems["Not in the checkpoint"] = now.keys() - then.keys()
    problems["Not in the optimizer"] = then.keys() - now.keys()
    problems["In another group"] = [key for key in now if then.get(key, now[key]) != now[key]]
    _require_match("optimizer", checkpoint, problems)
    return now


def _state_device(info: TensorInfo) -> torch.device:
    return state_device(info) if records.is_prepared(info) else info.tensor.device


def _verify_state(checkpoint: Checkpoint, info: TensorInfo, reference: Any) -> torch.Tensor:
    """Verifies one tensor of a parameter's state. Shards are not read yet, since the old state still takes room."""
    if isinstance(reference, str):
        return checkpoint.full_tensor(reference)
    name = reference["like_weight"]
    _require_match("optimizer", checkpoint, {"Of another shape": _misshapen(checkpoint, {name: info})})
    checkpoint.verify(name, records.optim_spec(info))
    return torch.empty(0)


def _read_state(checkpoint: Checkpoint, info: TensorInfo, reference: Any) -> torch.Tensor:
    if isinstance(reference, str):
        return checkpoint.full_tensor(reference)
    name, spec = reference["like_weight"], records.optim_spec(info)
    shard = torch.empty(spec.numel(), dtype=checkpoint.dtype(name), device=_state_device(info))
    checkpoint.read_into(shard, name, spec)
    return info.engine.as_state(info, shard) if records.is_prepared(info) else shard.view(info.shape)
