"""Gives each tensor its shard spec, its device and its block, once the engine is chosen."""

from collections import Counter
from collections.abc import Mapping

import torch

from shardwright._compat.pretrained import (
    is_dispatched,
)
from shardwright.distributed.device import CPU
from shardwright.distributed.sharding import Replicated, ShardSpec
from shardwright.paths import ancestors
from shardwright.planning.capabilities import Capabilities
from shardwright.planning.plan import ModelPlan, Plan
from shardwright.planning.shards import TensorClass, can_replace_with_shard, class_of
from shardwright.planning.tensor_info import TensorInfo


def plan_placement(model: ModelPlan, plan: Plan, specs: Mapping[TensorClass, ShardSpec]) -> None:
    modules = model.survey.modules.values()
    has_device_map = any("hf_device_map" in vars(module) for module in modules)
    has_hooks = any(map(is_dispatched, modules))
    model.keeps_device_map = has_device_map and has_hooks and plan.capabilities.one_process
    sharded = set(_sharded_params(model, plan.capabilities))
    for info in model.tensors:
        if info not in sharded:
            info.spec = Replicated.even(info.shape, plan.mesh)
            continue
        info.packing = info.four_bit
        info.spec = specs.get(class_of(info)) or plan.capabilities.param_sharding.even(info.shape, plan.mesh)
        if plan.options.offload == "all":
            info.device = CPU


def _sharded_params(model: ModelPlan, capabilities: Capabilities) -> list[TensorInfo]:
    if not capabilities.shards_params:
        return []
    if not capabilities.gathers_by_block:  # each stays the object it was, so any can be sharded
        return [info for info in model.tensors if info.kind == "parameter"]
    candidates = [info for info in model.tensors if can_replace_with_shard(info)]
    _assign_blocks(model, candidates)
    # A block's gradients are reduced in one buffer, of one dtype.
    sizes: dict[str, Counter[torch.dtype]] = {}
    for info in candidates:
        if info.trains:
            sizes.setdefault(info.block, Counter())[info.dtype] += info.shape.numel()
    main_dtypes = {block: counts.most_common(1)[0][0] for block, counts in sizes.items()}
    return [
        info
        for info in candidates
        if not info.dtype.is_complex and (not info.trains or info.dtype == main_dtypes[info.block])
    ]


def _assign_blocks(model: ModelPlan, infos: list[TensorInfo]) -> None:
    """A parameter that is tied across blocks belongs to the root."""
    blocks = set(model.blocks)

    def block_above(fqn: str) -> str:
        return next((above for above in ancestors(fqn) if above in blocks), "")

    block_of = {id(module): block_above(fqn) for fqn, module in model.survey.by_fqn.items()}
    for info in infos:
        users = {block_of[id(owner)] for owner, _ in info.owners}
        if len(info.paths) > 1:
            users |= set(map(block_above, info.fqns))
        info.block = users.pop() if len(users) == 1 else ""
