"""Gives each tensor its shard spec, its device and its block, once the engine is chosen."""

from collections import Counter
from collections.abc import Mapping

import torch

from shardwright._compat.pretrained import (
    is_dispatched,
)
from shardwright.distributed.device import CPU
from shardwright.distributed.sharding import Replicated, ShardSpec
from shardwright.errors import ShardwrightError
from shardwright.log import dtype_text
from shardwright.paths import ancestors, display_path
from shardwright.planning.capabilities import Capabilities
from shardwright.planning.plan import ModelPlan, Plan
from shardwright.planning.shards import TensorClass, can_replace_with_shard, class_of
from shardwright.planning.tensor_info import TensorInfo


def plan_placement(model: ModelPlan, plan: Plan, specs: Mapping[TensorClass, ShardSpec]) -> None:
    modules = model.survey.modules.values()
    has_device_map = any("hf_device_map" in vars(module) for module in modules)
    has_hooks = any(map(is_dispatched, modules))
    model.keeps_device_map = has_device_map and has_hooks and plan.capabilities.one_process
    sharded = groups_of(model, plan.capabilities)
    for info in model.tensors:
        info.block, info.device, info.packing = sharded.get(info, ""), plan.device, None
        if info not in sharded:
            if info.split:
                raise _cannot_split(info)
            info.spec = Replicated.even(info.shape, plan.mesh)
            continue
        info.packing = info.four_bit
        info.spec = specs.get(class_of(info)) or plan.capabilities.param_sharding.even(info.shape, plan.mesh)
        if plan.options.offload == "all":
            info.device = CPU


def _cannot_split(info: TensorInfo) -> ShardwrightError:
    if info.aliased:
        why, fix = "a list or another object also points at it", "Have the model read it from its layer alone."
    else:
        why = f"it trains in {dtype_text(info.dtype)}, and most of its block in another dtype"
        fix = "Give the trained weights of a block one real dtype, with precision= or dtypes=."
    return ShardwrightError(f"tensor_parallel cannot split {display_path(info.path)}: {why}.", fix)


def groups_of(model: ModelPlan, capabilities: Capabilities) -> dict[TensorInfo, str]:
    """Returns the parameters that the engine shards, each with the FQN of the block that gathers it."""
    if not capabilities.shards_params:
        return {}
    if not capabilities.gathers_by_block:  # each stays the object it was, so any can be sharded
        return {info: "" for info in model.tensors if info.kind == "parameter"}
    candidates = _blocks_of(model, [info for info in model.tensors if can_replace_with_shard(info)])
    # A block's gradients are reduced in one buffer, of one dtype.
    sizes: dict[str, Counter[torch.dtype]] = {}
    for info, block in candidates.items():
        if info.trains:
            sizes.setdefault(block, Counter())[info.dtype] += info.shape.numel()
    main_dtypes = {block: counts.most_common(1)[0][0] for block, counts in sizes.items()}
    return {
        info: block
        for info, block in candidates.items()
        if not info.dtype.is_complex and (not info.trains or info.dtype == main_dtypes[block])
    }


def _blocks_of(model: ModelPlan, infos: list[TensorInfo]) -> dict[TensorInfo, str]:
    """A parameter that is tied across blocks belongs to the root."""
    blocks = set(model.blocks)

    def block_above(fqn: str) -> str:
        return next((above for above in ancestors(fqn) if above in blocks), "")

    block_of = {id(module): block_above(fqn) for fqn, module in model.survey.by_fqn.items()}
    found = {}
    for info in infos:
        users = {block_of[id(owner)] for owner, _ in info.owners}
        if len(info.paths) > 1:
            users |= set(map(block_above, info.fqns))
        found[info] = users.pop() if len(users) == 1 else ""
    return found
