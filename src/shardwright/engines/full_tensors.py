"""Puts full tensors together from the shards that ranks keep, and takes them apart."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardwright.distributed.mesh import Mesh, MeshDim
from shardwright.distributed.sharding import SplitShard
from shardwright.engines.base import ParamInfo, param_info_of
from shardwright.engines.contents import survey_prepared
from shardwright.nested import is_dtensor, local_tensor, raw_bytes
from shardwright.planning.tensor_info import TensorInfo


def average(tensors: list[torch.Tensor], mesh: Mesh, ranks: MeshDim | None = None) -> None:
    """Replaces each with its mean over `ranks`, or else over those that share a loss, in one collective for each dtype.

    Tensor-parallel ranks have the same values but for rounding. They take part, so that all end with the same bits.
    """
    ranks = ranks or mesh.job
    if ranks.size == 1:
        return
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        alike = [tensor for tensor in tensors if tensor.dtype == dtype]
        flat = torch.cat([tensor.reshape(-1) for tensor in alike]).to(mesh.device).div_(ranks.size)
        dist.all_reduce(flat, group=ranks.group)
        for tensor, shard in zip(alike, flat.split([tensor.numel() for tensor in alike]), strict=True):
            tensor.copy_(shard.view(tensor.shape))


def gather_to_main(info: ParamInfo) -> torch.Tensor | None:
    """Returns a copy of the full parameter in the main rank's host memory, and None elsewhere. All ranks call it."""
    mesh, spec, shard = info.engine.mesh, info.spec, info.engine.local_shard(info)
    if spec.shards.size == 1:
        shape = info.shape if spec.is_sharded else shard.shape
        return shard.as_subclass(torch.Tensor).to("cpu", copy=True).reshape(shape) if mesh.is_main else None
    if not mesh.is_main:
        if spec.replicas.rank == 0 and shard.numel():
            dist.send(raw_bytes(shard.cpu()), 0, mesh.control.group)
        return None
    full = torch.empty(info.shape, dtype=shard.dtype, device="cpu")
    for index, job_rank in enumerate(spec.shards.job_ranks):
        if index == 0:
            spec.put(full, shard, index)
        elif spec.numel(index):
            in_place = not isinstance(spec, SplitShard) and spec.select(full, index).is_contiguous()
            received = spec.select(full, index) if in_place else full.new_empty(spec.numel(index))
            dist.recv(raw_bytes(received), job_rank, mesh.control.group)
            if not in_place:
                spec.put(full, received, index)
    return full


def gather_to_all(info: ParamInfo) -> torch.Tensor:
    """Returns a copy of the full parameter on every rank's device. All ranks call it."""
    return join_shards(info.engine.local_shard(info), info)


def join_shards(shard: torch.Tensor, info: ParamInfo) -> torch.Tensor:
    """The same for any tensor that is sharded as the parameter is."""
    full = torch.zeros(info.shape, dtype=shard.dtype, device=info.engine.mesh.device)
    info.spec.put(full, shard)
    if info.spec.shards.size > 1:  # each byte is zero on all ranks but one, whatever the spec, so the sum is exact
        dist.all_reduce(raw_bytes(full), group=info.spec.shards.group)
    return full


def sharded_info(value: object) -> ParamInfo | None:
    """Returns the record of a sharded parameter, and None for any other value."""
    info = param_info_of(value) if isinstance(value, torch.Tensor) else None
    return info if info is not None and info.spec.is_sharded else None


def is_shard(value: object) -> bool:
    """Whether the value is a sharded parameter or its record, or a DTensor that was made from one."""
    if isinstance(value, TensorInfo):
        return value.spec.is_sharded
    return isinstance(value, torch.Tensor) and (sharded_info(value) is not None or is_dtensor(value))


def holds_shards(module: nn.Module) -> bool:
    """Whether any parameter is sharded. The module may be a prepared model, a part of one, or hold some."""
    return any(map(is_shard, module.parameters()))


def entries(module: nn.Module) -> dict[str, Any]:
    """Returns the state dict of a model or submodule, with its record in place of each prepared parameter."""
    # A state dict hook may hand on a `detach()`, which is the full value only if the parameter is not sharded.
    by_fqn = {key: found.tensor for found in survey_prepared(module) for key in found.fqns}
    sharded = {key: info for key, tensor in by_fqn.items() if (info := param_info_of(tensor)) and info.spec.is_sharded}
    items = {}
    for key, value in type(module).state_dict(module, keep_vars=True).items():
        info = param_info_of(value) if isinstance(value, torch.Tensor) else None
        items[key] = info or sharded.get(key, value)
    return items


def full_items(items: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields the entries on the host, one at a time. All ranks iterate; only the main rank's values mean anything."""
    for key, value in items.items():
        yield key, full_value(value) if isinstance(value, (TensorInfo, torch.Tensor)) else value


def full_value(value: ParamInfo | torch.Tensor) -> torch.Tensor | None:
    """Returns a copy of the full tensor in the main rank's host memory. For a shard, all ranks call it."""
    if isinstance(value, TensorInfo):
        return gather_to_main(value)
    if is_dtensor(value):
        value = value.detach().full_tensor()  # type: ignore[attr-defined]
    return local_tensor(value).to("cpu", copy=True)


def write(info: ParamInfo, full: torch.Tensor) -> None:
    shard = info.engine.local_shard(info)
    shard.copy_(info.spec.select(full).reshape(shard.shape))
    info.is_rewritten = info.packing is not None
