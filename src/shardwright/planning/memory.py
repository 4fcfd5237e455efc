"""The memory that a rank needs for parameters, gradients and optimizer state."""

from collections import Counter

import torch

from shardwright.distributed.mesh import Mesh
from shardwright.planning.capabilities import Capabilities
from shardwright.planning.plan import Memory, Plan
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


def gathered_bytes(plan: Plan) -> int:
    """Returns a lower bound of what gathering block by block adds to a rank's memory, or 0 if the engine does not.

    An all-gather fills a buffer, which is then copied into the parameters. So each group is held twice for a moment,
    and the root's stays gathered beside the blocks.
    """
    if not plan.capabilities.gathers_by_block:
        return 0
    copies, largest = 2 if plan.mesh.shard.size > 1 else 1, 0
    for model in plan.models:
        sizes: Counter[str] = Counter()
        for info in model.tensors:
            if info.spec.is_sharded:
                narrowed = model.compute.autocast and info.dtype == torch.float32  # at best
                nbytes = info.packing.nbytes if info.packing else info.nbytes // (2 if narrowed else 1)
                sizes[info.block] += nbytes // plan.mesh.tensor.size if info.split else nbytes
        root = sizes.pop("", 0)
        largest = max(largest, copies * root, root + copies * max(sizes.values(), default=0))
    return largest
