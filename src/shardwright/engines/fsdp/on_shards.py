"""Elementwise operators and reductions, which need only this rank's shard of a tensor."""

import math
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardwright._compat.dtensor import shard_of
from shardwright.engines.fsdp import tensors
from shardwright.engines.fsdp.tensors import (
    Args,
    Function,
    GatheredTensor,
    Kwargs,
    ShardedTensor,
    is_alike,
    is_recorded,
    mark_gathered,
)
from shardwright.nested import map_tensors


def shard_for(target: ShardedTensor, operand: torch.Tensor) -> torch.Tensor:
    """Returns the elements of an operand that meet this rank's shard of the target."""
    if is_alike(operand, target):
        shard = tensors.local_of(operand) if isinstance(operand, ShardedTensor) else shard_of(operand)
        return shard.to(shard_of(target).device)
    full = operand.full_tensor() if isinstance(operand, (DTensor, GatheredTensor)) else operand
    if full.ndim == 0:
        return full if full.is_cpu else full.to(shard_of(target).device)
    return target.shard_layout.spec.select(full.expand(target.shape)).to(shard_of(target).device)


def edit_shard(function: Function, target: ShardedTensor, args: Args, kwargs: Kwargs) -> ShardedTensor:
    tensors.before_write(target)
    args, kwargs = map_tensors((args, kwargs), lambda each: shard_for(target, each))
    function(*args, **kwargs)
    tensors.after_write(target)
    return target


def _is_elementwise_on(sharded: ShardedTensor, operands: list[torch.Tensor]) -> bool:
    """A plain operand may be each rank's own, as activations are. Only a number outside autograd is taken as shared."""
    recorded = any(is_recorded(each) for each in operands)
    return all(is_alike(each, sharded) or (each.ndim == 0 and not recorded) for each in operands)


def stays_sharded(
    function: Function, name: str, sharded: ShardedTensor, operands: list[torch.Tensor], args: Args, kwargs: Kwargs
) -> bool:
    if name == "to" or "device" in kwargs:
        if len(operands) > 1:
            return False
        empty = shard_of(sharded).new_empty(0)
        return bool(function(empty, *args[1:], **kwargs).device == empty.device)
    return _is_elementwise_on(sharded, operands)


def run_on_shards(function: Function, sharded: ShardedTensor, args: Args, kwargs: Kwargs) -> Any:
    local_args, local_kwargs = map_tensors((args, kwargs), lambda each: shard_for(sharded, each))
    result = function(*local_args, **local_kwargs)
    if args and result is local_args[0]:  # as `.float()` does to a float
        return args[0]
    return tensors.like(sharded, result) if isinstance(result, torch.Tensor) else result


def reduces_by_shard(name: str, sharded: ShardedTensor, args: Args, kwargs: Kwargs) -> bool:
    if not args or args[0] is not sharded or sharded.shard_layout.has_empty_shards():
        return False
    given = {key: value for key, value in kwargs.items() if value is not None and value is not False}
    if name in ("norm", "linalg_vector_norm"):
        order = given.pop("p", given.pop("ord", args[1] if len(args) == 2 else 2))
        return len(args) <= 2 and given.keys() <= {"dtype"} and (order == "fro" or is_positive(order))
    shares_ties = name in ("max", "min", "amax", "amin") and is_recorded(sharded)
    return len(args) == 1 and not given and not shares_ties


def is_positive(order: object) -> bool:
    return isinstance(order, (int, float)) and order > 0


def reduce(function: Function, name: str, sharded: ShardedTensor, rest: Args, kwargs: Kwargs) -> torch.Tensor:
    layout, shard = sharded.shard_layout, tensors.local_of(sharded)
    layout.wait_for_all_ranks("a read of")
    if name == "mean":
        share = shard.numel() / math.prod(layout.spec.shape)
        return mark_gathered(layout.stack(shard.mean() * share).sum())
    return mark_gathered(function(layout.stack(function(shard, *rest, **kwargs)), *rest, **kwargs))
