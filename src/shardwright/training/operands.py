"""Runs the user's optimizer on what this rank owns, and keeps its state in that form."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwright.engines.weights import Weight, weight_of
from shardwright.nested import is_distributed, local, map_tensors
from shardwright.normalization.state import follow
from shardwright.runtime.device import CPU


def is_offloaded(weight: Weight) -> bool:
    return weight.engine.options.offload == "optimizer"


def state_device(weight: Weight) -> torch.device:
    return CPU if is_offloaded(weight) or weight.operand is None else local(weight.operand).device


def needs_swap(weights: list[Weight]) -> bool:
    return any(weight.operand is not weight.param or is_offloaded(weight) for weight in weights)


@contextmanager
def swapped(optimizer: Optimizer) -> Iterator[None]:
    """Outside a step, groups and state hold the model's parameters. For the step they hold the operands."""
    groups, state = optimizer.param_groups, optimizer.state
    params = [group["params"] for group in groups]
    pairs = [[(p, operand) for p in members if (operand := _operand(p)) is not None] for members in params]
    optimizer.state = defaultdict(dict, {key: value for key, value in state.items() if isinstance(key, str)})
    for group, members in zip(groups, pairs, strict=True):
        group["params"] = [operand for _, operand in members]
        optimizer.state.update({operand: state[param] for param, operand in members if param in state})
    try:
        yield
    finally:
        stepped, optimizer.state = optimizer.state, state
        state.update({key: value for key, value in stepped.items() if isinstance(key, str)})
        for group, before, members in zip(groups, params, pairs, strict=True):
            group["params"] = before
            for param, operand in members:
                if operand in stepped:
                    state[param] = stepped[operand]
                weight = weight_of(param)
                if weight and weight.operand is not None and operand is not weight.operand:
                    local(weight.operand).copy_(operand.detach())


def _operand(param: torch.Tensor) -> torch.Tensor | None:
    weight = weight_of(param)
    assert weight is not None
    operand, gradient = weight.operand, weight.engine.gradient(weight)
    if operand is None or not (is_offloaded(weight) or (gradient is not None and gradient.dtype != operand.dtype)):
        return operand
    if gradient is None or not gradient.numel():
        return None
    stand_in = nn.Parameter(local(operand).to(state_device(weight)))
    stand_in.grad = gradient.to(stand_in)
    return stand_in


def conform(optimizer: Optimizer) -> None:
    """Cuts state that is whole down to this rank's part, and moves all of it to where the step runs."""
    for group in optimizer.param_groups:
        for param in group["params"]:
            weight = weight_of(param)
            if weight is None or not optimizer.state.get(param):
                continue
            if weight.operand is None:
                del optimizer.state[param]
            else:
                optimizer.state[param] = _conformed(optimizer.state[param], weight, group)


def _conformed(state: dict[str, Any], weight: Weight, group: dict[str, Any]) -> dict[str, Any]:
    engine, operand = weight.engine, weight.operand
    assert operand is not None
    span, divided = weight.operand_span, is_distributed(operand) or operand.shape != weight.shape

    def cut(tensor: torch.Tensor) -> torch.Tensor:
        if is_distributed(tensor) or tensor.shape != weight.shape or not divided:
            return tensor
        return engine.as_state(weight, tensor.reshape(-1)[slice(*span)].to(state_device(weight), copy=True))

    def share(tensor: torch.Tensor) -> torch.Tensor:
        return tensor if is_distributed(tensor) or not tensor.dim() else engine.as_shared_state(weight, tensor)

    state = {name: value if name == "step" else map_tensors(value, cut, True) for name, value in state.items()}
    state = follow(state, state_device(weight), weight.dtype, group)
    return map_tensors(state, share, True) if is_distributed(operand) and not is_offloaded(weight) else state
