"""The memory that a rank needs for parameters, gradients and optimizer state."""

from collections import Counter

from shardwright.distributed.mesh import Mesh
from shardwright.planning.capabilities import Capabilities
from shardwright.planning.plan import Memory
from shardwright.planning.shards import TensorClass, choose_specs


def memory_of(classes: Counter[TensorClass], capabilities: Capabilities, mesh: Mesh, offload: str | None) -> Memory:
    """Returns what the rank with the largest shards needs."""
    params = gradients = state = host = 0.0
    specs = choose_specs(classes, capabilities, mesh) if capabilities.shards_params else {}
    for each, count in classes.items():
        full = each.shape.numel() * each.itemsize * count
        if not capabilities.shards_params:
            share = full // mesh.shard.size
        elif each.shardable:
            share = specs[each].padded_numel * each.itemsize * count
        else:
            share = full
        param = share if capabilities.shards_params else full
        gradient = 0
        if each.trains:
            gradient = share if capabilities.shards_gradients else full
        if offload == "all" and each.shardable:
            host += param + gradient + share * each.state
            continue
        params, gradients = params + param, gradients + gradient
        if offload:
            host += share * each.state
        else:
            state += share * each.state
    return Memory(weights=int(params), gradients=int(gradients), optimizer=int(state), host=int(host))
