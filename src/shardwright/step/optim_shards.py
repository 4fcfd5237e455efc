"""Runs the user's optimizer on this rank's *optimizer shards*, and keeps its state in that form.

An optimizer shard is what `optim_spec` gives this rank of a parameter: the parameter itself, or a view of its memory.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwright.distributed.device import CPU
from shardwright.engines.base import ParamInfo, param_info_of
from shardwright.nested import is_dtensor, local_tensor, map_tensors
from shardwright.transforms.optimizer_state import follow


def is_offloaded(info: ParamInfo) -> bool:
    return info.engine.options.offload == "optimizer"


def state_device(info: ParamInfo) -> torch.device:
    return CPU if is_offloaded(info) or info.optim_shard is None else local_tensor(info.optim_shard).device


def needs_swap(infos: list[ParamInfo]) -> bool:
    return any(info.optim_shard is not info.tensor or is_offloaded(info) for info in infos)


@contextmanager
def swapped(optimizer: Optimizer) -> Iterator[None]:
    """Has the optimizer's groups and state hold the optimizer shards, in place of the model's parameters."""
    groups, state = optimizer.param_groups, optimizer.state
    params = [group["params"] for group in groups]
    pairs = [
        [(p, optim_shard) for p in members if (optim_shard := _tensor_to_step(p)) is not None] for members in params
    ]
    optimizer.state = defaultdict(dict, {key: value for key, value in state.items() if isinstance(key, str)})
    for group, members in zip(groups, pairs, strict=True):
        group["params"] = [optim_shard for _, optim_shard in members]
        optimizer.state.update({optim_shard: state[param] for param, optim_shard in members if param in state})
    try:
        yield
    finally:
        stepped, optimizer.state = optimizer.state, state
        state.update({key: value for key, value in stepped.items() if isinstance(key, str)})
        for group, before, members in zip(groups, params, pairs, strict=True):
            group["params"] = before
            for param, optim_shard in members:
                if optim_shard in stepped:
                    state[param] = stepped[optim_shard]
                info = param_info_of(param)
                if info and info.optim_shard is not None and optim_shard is not info.optim_shard:
                    local_tensor(info.optim_shard).copy_(optim_shard.detach())


def _tensor_to_step(param: torch.Tensor) -> torch.Tensor | None:
    info = param_info_of(param)
    assert info is not None
    optim_shard, gradient = info.optim_shard, info.engine.gradient(info)
    if optim_shard is None or not (
        is_offloaded(info) or (gradient is not None and gradient.dtype != optim_shard.dtype)
    ):
        return optim_shard
    if gradient is None or not gradient.numel():
        return None
    stand_in = nn.Parameter(local_tensor(optim_shard).to(state_device(info)))
    stand_in.grad = gradient.to(stand_in)
    return stand_in


def conform(optimizer: Optimizer) -> None:
    """Cuts full-sized state down to this rank's shard, and moves all state to where the step runs."""
    for group in optimizer.param_groups:
        for param in group["params"]:
            info = param_info_of(param)
            if info is None or not optimizer.state.get(param):
                continue
            if info.optim_shard is None:
                del optimizer.state[param]
            else:
                optimizer.state[param] = _conformed(optimizer.state[param], info, group)


def _conformed(state: dict[str, Any], info: ParamInfo, group: dict[str, Any]) -> dict[str, Any]:
    engine, optim_shard = info.engine, info.optim_shard
    assert optim_shard is not None
    divided = is_dtensor(optim_shard) or optim_shard.shape != info.shape

    def cut(tensor: torch.Tensor) -> torch.Tensor:
        if is_dtensor(tensor) or tensor.shape != info.shape or not divided:
            return tensor
        return engine.as_state(info, info.optim_spec.select(tensor).to(state_device(info), copy=True).contiguous())

    def share(tensor: torch.Tensor) -> torch.Tensor:
        return tensor if is_dtensor(tensor) or not tensor.dim() else engine.as_shared_state(info, tensor)

    state = {name: value if name == "step" else map_tensors(value, cut, True) for name, value in state.items()}
    state = follow(state, state_device(info), info.dtype, group)
    return map_tensors(state, share, True) if is_dtensor(optim_shard) and not is_offloaded(info) else state
