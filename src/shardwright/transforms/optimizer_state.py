"""Keeps the tensors in an optimizer's state, however nested, with their parameter."""

from collections.abc import Collection
from typing import Any

import torch
from torch.optim import Optimizer

from shardwright.nested import is_dtensor, map_tensors
from shardwright.planning.dtypes import HALVES
from shardwright.planning.plan import ModelPlan


def follow(state: dict[str, Any], device: torch.device, dtype: torch.dtype, group: dict[str, Any]) -> dict[str, Any]:
    """Returns one parameter's state on its device. 16-bit tensors in it take the parameter's dtype."""

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if is_dtensor(tensor):
            return tensor
        narrow = tensor.dtype in HALVES and dtype.is_floating_point
        return tensor.to(device, dtype if narrow else tensor.dtype)

    on_host = not (group.get("fused") or group.get("capturable"))  # reading `step` must not wait for the device
    return {
        name: value.cpu()
        if name == "step" and on_host and isinstance(value, torch.Tensor) and not is_dtensor(value)
        else map_tensors(value, move, objects=True)
        for name, value in state.items()
    }


def recast(state: dict[str, Any], old: torch.dtype, new: torch.dtype) -> dict[str, Any]:
    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(new) if tensor.dtype == old else tensor

    return {name: value if name == "step" else map_tensors(value, cast, True) for name, value in state.items()}


def follow_parameters(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        for param in group["params"]:
            if optimizer.state.get(param):
                optimizer.state[param] = follow(optimizer.state[param], param.device, param.dtype, group)


def adjust_optimizers(optimizers: list[Optimizer], models: list[ModelPlan]) -> None:
    """Before the parameters change: casts the state as they will be, and decides which each optimizer holds."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    for model in models:
        members = {id(info.tensor): info for info in model.tensors}
        for group in groups:
            _drop_params(group, model.survey.untied)
        for optimizer in optimizers:
            for param, state in optimizer.state.items():
                if id(param) in members and members[id(param)].dtype != param.dtype:
                    optimizer.state[param] = recast(state, param.dtype, members[id(param)].dtype)
        if groups:
            group = next((each for each in groups if any(id(param) in members for param in each["params"])), groups[0])
            group["params"] += [info.tensor for info in model.adopted]
            group.get("param_names", []).extend(info.fqn for info in model.adopted)


def _drop_params(group: dict[str, Any], ids: Collection[int]) -> None:
    kept = [index for index, param in enumerate(group["params"]) if id(param) not in ids]
    if len(kept) < len(group["params"]):
        for name in group.keys() & {"params", "param_names"}:
            group[name][:] = [group[name][index] for index in kept]
