"""Runs the user's optimizer on this rank's *optimizer shards*, and keeps its state in that form.

An optimizer shard is what `optim_spec` gives this rank of a parameter: the parameter itself, or a view of its memory.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwright.distributed.device import CPU
from shardwright.engines.base import ParamInfo, param_info_of
from shardwright.nested import is_dtensor, local_tensor, map_tensors
from shardwright.planning.trial import tags_of
from shardwright.step import identities
from shardwright.transforms.optimizer_state import follow

Copies = dict[ParamInfo, nn.Parameter]  # stepped in place of optimizer shards, as on the host. Empty between steps.


def is_offloaded(info: ParamInfo) -> bool:
    return info.engine.options.offload == "optimizer"


def state_device(info: ParamInfo) -> torch.device:
    return CPU if is_offloaded(info) or info.optim_shard is None else local_tensor(info.optim_shard).device


def needs_swap(infos: list[ParamInfo]) -> bool:
    return any(info.optim_shard is not info.tensor or is_offloaded(info) for info in infos)


@contextmanager
def swapped(
    optimizer: Optimizer, owned: Collection[ParamInfo], copies: Copies, in_step: bool, knows_parameters: bool
) -> Iterator[None]:
    """Has the optimizer's groups and state hold the optimizer shards, in place of the model's parameters.

    Those that are `owned` are left to `Owners`. A step leaves out a tensor that it would copy in vain. An optimizer
    of a class that is not torch's own may know its parameters by identity, as in a set of those without decay.
    """
    groups, state = optimizer.param_groups, optimizer.state
    params, names = [group["params"] for group in groups], [group.get("param_names") for group in groups]
    tensors = [[_tensor_to_step(param, owned, copies, in_step) for param in members] for members in params]
    pairs = [
        [(param, tensor) for param, tensor in zip(members, stepped, strict=True) if tensor is not None]
        for members, stepped in zip(params, tensors, strict=True)
    ]
    for group, named, stepped in zip(groups, names, tensors, strict=True):
        if named:
            group["param_names"] = [name for name, tensor in zip(named, stepped, strict=False) if tensor is not None]
    optimizer.state = defaultdict(dict, {key: value for key, value in state.items() if isinstance(key, str)})
    for group, members in zip(groups, pairs, strict=True):
        group["params"] = [optim_shard for _, optim_shard in members]
        optimizer.state.update({optim_shard: state[param] for param, optim_shard in members if param in state})
    try:
        with ExitStack() as stack:
            if knows_parameters:
                stand_ins = {id(param): tensor for members in pairs for param, tensor in members if tensor is not param}
                kept = [[tensor is not None for tensor in stepped] for stepped in tensors]
                stack.enter_context(identities.known_as_their_parameters(optimizer, stand_ins))
                stack.enter_context(identities.at_new_places(optimizer, kept))
            yield
    finally:
        after, optimizer.state = optimizer.state, state
        state.update({key: value for key, value in after.items() if isinstance(key, str)})
        for group, before, named, members in zip(groups, params, names, pairs, strict=True):
            group["params"] = before
            if named:
                group["param_names"] = named
            for param, optim_shard in members:
                if optim_shard in after:
                    state[param] = after[optim_shard]
                info = param_info_of(param)
                if info and info.optim_shard is not None and optim_shard is not info.optim_shard and info not in owned:
                    local_tensor(info.optim_shard).copy_(optim_shard.detach())
                    optim_shard.grad, optim_shard.data = None, optim_shard.new_empty(0)


def _tensor_to_step(
    param: torch.Tensor, owned: Collection[ParamInfo], copies: Copies, in_step: bool
) -> torch.Tensor | None:
    info = param_info_of(param)
    assert info is not None
    if info in owned:
        return param
    optim_shard, gradient = info.optim_shard, info.engine.gradient(info)
    if optim_shard is None or not (
        is_offloaded(info) or (gradient is not None and gradient.dtype != optim_shard.dtype)
    ):
        return optim_shard
    has_gradient = gradient is not None and gradient.numel() > 0
    if not (has_gradient or (info.trains and not in_step)):
        return None
    values = local_tensor(optim_shard).to(state_device(info))
    if info in copies:
        copies[info].data = values
    else:
        copies[info] = nn.Parameter(values)
    stand_in = copies[info]
    vars(stand_in).update(tags_of(param))
    if gradient is not None:
        stand_in.grad = gradient.to(stand_in)
    return stand_in


def copy_tags(infos: list[ParamInfo]) -> None:
    """Gives the optimizer shards the attributes that the script has put on their parameters."""
    for info in infos:
        if info.optim_shard is not None and info.optim_shard is not info.tensor:
            vars(info.optim_shard).update(tags_of(info.tensor))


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
