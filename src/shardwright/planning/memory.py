"""The memory that a rank needs for parameters, gradients and optimizer state."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from shardwright.distributed.mesh import Mesh
from shardwright.planning.capabilities import Capabilities
from shardwright.planning.placement import can_replace_with_shard
from shardwright.planning.plan import Memory
from shardwright.planning.tensor_info import TensorInfo


@dataclass(frozen=True, kw_only=True)
class CostClass:
    """Tensors that cost the same. A model has few such classes, however many layers."""

    shape: torch.Size
    itemsize: int
    trains: bool
    state: float  # bytes of optimizer state for each byte of the tensor
    shardable: bool


def count_costs(infos: Iterable[TensorInfo]) -> Counter[CostClass]:
    return Counter(
        CostClass(
            shape=info.shape,
            itemsize=info.dtype.itemsize,
            trains=info.trains,
            state=info.requirements.state if info.requirements else 0,
            shardable=can_replace_with_shard(info),
        )
        for info in infos
    )


def memory_of(costs: Counter[CostClass], capabilities: Capabilities, mesh: Mesh, offload: str | None) -> Memory:
    """Returns what the rank with the largest shards needs."""
    params = gradients = state = host = 0.0
    for cost, count in costs.items():
        full = cost.shape.numel() * cost.itemsize * count
        if not capabilities.shards_params:
            share = full // mesh.shard.size
        elif cost.shardable:
            share = capabilities.param_sharding.even(cost.shape, mesh).padded_numel * cost.itemsize * count
        else:
            share = full
        param = share if capabilities.shards_params else full
        gradient = 0
        if cost.trains:
            gradient = share if capabilities.shards_gradients else full
        if offload == "all" and cost.shardable:
            host += param + gradient + share * cost.state
            continue
        params, gradients = params + param, gradients + gradient
        if offload:
            host += share * cost.state
        else:
            state += share * cost.state
    return Memory(weights=int(params), gradients=int(gradients), optimizer=int(state), host=int(host))
