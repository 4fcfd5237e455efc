"""Goes between a full tensor and the DTensor that a split layer computes with, which holds this rank's part of it.

All tensor-parallel ranks compute the same loss, so each has the whole gradient of a full tensor, and keeps its part.
"""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardwright._compat.dtensor import dtensor_like, shard_of
from shardwright.distributed.sharding import SplitShard
from shardwright.engines.base import ParamInfo
from shardwright.engines.fsdp.layout import all_gather


def joined(unsharded: torch.Tensor, info: ParamInfo) -> torch.Tensor:
    """Returns a plain full tensor, through which gradients flow. All tensor-parallel ranks call it."""
    return _Join.apply(unsharded, info) if isinstance(unsharded, DTensor) else unsharded


def own_part(full: torch.Tensor, info: ParamInfo) -> torch.Tensor:
    """Returns what this rank computes with, of a full tensor."""
    return info.spec.by_part(info.engine.mesh).select(full) if isinstance(info.spec, SplitShard) else full


def memory_of(unsharded: torch.Tensor) -> torch.Tensor:
    return shard_of(unsharded) if isinstance(unsharded, DTensor) else unsharded


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, unsharded: DTensor, info: ParamInfo) -> torch.Tensor:
        ctx.like, ctx.info, mesh = unsharded, info, info.engine.mesh
        if isinstance(info.spec, SplitShard):
            return all_gather(shard_of(unsharded), info.spec.by_part(mesh), mesh)
        return shard_of(unsharded).detach().clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[DTensor, None]:
        part = own_part(gradients[0], ctx.info).clone(memory_format=torch.contiguous_format)
        return dtensor_like(ctx.like, part), None
