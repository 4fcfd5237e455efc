"""Puts together optimizer state that was made on FSDP's shards, for an optimizer that now steps whole tensors."""

from typing import Any

import torch

from shardwright.engines.base import ParamInfo
from shardwright.engines.full_tensors import join_shards
from shardwright.nested import is_dtensor, local_tensor, map_tensors, tensors_in


def from_dtensors(state: dict[str, Any], info: ParamInfo) -> dict[str, Any]:
    """Returns one parameter's state with full tensors in place of DTensors. If it has any, all ranks call it."""

    def gather(tensor: torch.Tensor) -> torch.Tensor:
        if not is_dtensor(tensor):
            return tensor
        from shardwright._compat.dtensor import dtensor_like  # which takes half a second where FSDP is not in use

        shard = local_tensor(tensor)
        if info.split and tensor.shape == info.shape:  # placements do not tell of sections
            return join_shards(shard, info).to(shard.device)
        return dtensor_like(tensor, shard.to(info.engine.mesh.device)).full_tensor().to(shard.device)

    return map_tensors(state, gather, objects=True)


def from_plain_shards(state: dict[str, Any], info: ParamInfo) -> dict[str, Any]:
    """The same for offloaded state, which a rank with an empty shard does not have. All ranks call it."""
    spec = info.spec
    shape = spec.select(torch.empty(spec.shape, device="meta"), 0).shape
    everyone = info.engine.mesh.control.gather("load_state_dict()", map_tensors(state, torch.Tensor.cpu, objects=True))
    states = {index: everyone[rank] for index, rank in enumerate(spec.shards.job_ranks) if everyone[rank]}
    pieces = zip(*(tensors_in(each, objects=True) for each in states.values()), strict=True)

    def join(tensor: torch.Tensor) -> torch.Tensor:
        shards = next(pieces)
        if tensor.shape != shape:
            return tensor
        full = tensor.new_empty(spec.shape)
        for index, shard in zip(states, shards, strict=True):
            spec.put(full, shard, index)
        return full

    return map_tensors(states[0], join, objects=True) if states else {}
