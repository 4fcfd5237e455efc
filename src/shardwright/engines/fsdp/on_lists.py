"""The operators that take lists of tensors, which torch's optimizers, clipping and GradScaler use."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from shardwright._compat import operators
from shardwright._compat.dtensor import shard_of
from shardwright.engines.fsdp import tensors
from shardwright.engines.fsdp.on_full_tensors import run_on_full_tensors
from shardwright.engines.fsdp.on_shards import is_positive
from shardwright.engines.fsdp.tensors import (
    Args,
    Function,
    GatheredTensor,
    Kwargs,
    ShardedTensor,
    is_alike,
    is_recorded,
    is_split,
    mark_gathered,
)
from shardwright.nested import map_tensors, tensors_in


def run_foreach(function: Function, name: str, args: Args, kwargs: Kwargs) -> Any:
    """Runs one kernel on the shards at all positions where it can, and each other position on full tensors."""
    firsts, single = args[0], name.removeprefix(operators.FOREACH)
    in_place, positions = single.endswith("_"), range(len(firsts))
    lists = [each for each in (*args, *kwargs.values()) if isinstance(each, (list, tuple))]
    rows = [tensors_in([each[index] for each in lists]) for index in positions]
    local = []
    if not any(is_recorded(each) for row in rows for each in row) and not operators.in_custom_function():
        order: Any = args[1] if len(args) > 1 else kwargs.get("ord", 2)
        if name == operators.FOREACH_NORM and is_positive(order):
            return _norms(firsts, order, kwargs.get("dtype"))
        if single in operators.ELEMENTWISE or single in operators.ELEMENTWISE_IN_PLACE:
            local = [index for index in positions if _is_row_local(rows[index])]
    results: dict[int, torch.Tensor] = {}
    if local:
        results.update(zip(local, run_on_all_shards(function, in_place, *_at(local, args, kwargs)), strict=True))
    for index in positions:
        if index not in results:
            computed = run_on_full_tensors(function, name, *_at([index], args, kwargs))
            results[index] = firsts[index] if in_place else computed[0]
    return tuple(results[index] for index in positions)


def _at(positions: list[int], args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """Returns the arguments with only these positions left in each list."""

    def cut(value: Any) -> Any:
        return [value[index] for index in positions] if isinstance(value, (list, tuple)) else value

    return tuple(map(cut, args)), {key: cut(value) for key, value in kwargs.items()}


def _is_row_local(row: list[torch.Tensor]) -> bool:
    if isinstance(row[0], ShardedTensor):
        return all(is_alike(each, row[0]) for each in row)
    return not any(isinstance(each, DTensor) or getattr(each, "source", None) for each in row)


def _local(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, ShardedTensor):
        return tensors.read_shard(tensor)
    if isinstance(tensor, GatheredTensor):
        return tensors.plain(tensor)
    return shard_of(tensor) if isinstance(tensor, DTensor) else tensor


def run_on_all_shards(function: Function, in_place: bool, args: Args, kwargs: Kwargs) -> Any:
    written = [each for each in args[0] if isinstance(each, ShardedTensor)] if in_place else []
    for each in written:
        tensors.before_write(each)
    local_args, local_kwargs = map_tensors((args, kwargs), _local)
    results = function(*local_args, **local_kwargs)
    for each in written:
        tensors.after_write(each)
    if in_place:
        return args[0]
    return tuple(
        tensors.like(first, result) if isinstance(first, ShardedTensor) else result
        for first, result in zip(args[0], results, strict=True)
    )


def _norms(operands: list[torch.Tensor], order: float, dtype: torch.dtype | None) -> tuple[torch.Tensor, ...]:
    """Returns each tensor's norm, with one collective for all that one mesh shards. torch's clipping comes here."""
    norms = []
    by_group: dict[int, list[int]] = {}
    for index, each in enumerate(operands):
        shard = _local(each)
        norms.append(torch.linalg.vector_norm(shard if shard.numel() else shard.new_zeros(1), order, dtype=dtype))
        if isinstance(each, ShardedTensor) and is_split(each):
            by_group.setdefault(each.shard_layout.mesh.model.size, []).append(index)
    for indexes in by_group.values():
        first = operands[indexes[0]]
        assert isinstance(first, ShardedTensor)
        mesh = first.shard_layout.mesh
        own = [norms[index] for index in indexes]
        if mesh.tensor.rank > 0:  # what is not split counts once, on the first tensor-parallel rank
            layouts = [operands[index].shard_layout for index in indexes]  # type: ignore[attr-defined]
            own = [norm if layout.split else torch.zeros_like(norm) for norm, layout in zip(own, layouts, strict=True)]
        parts = first.shard_layout.stack(torch.stack(own), mesh.model)
        totals = torch.linalg.vector_norm(parts, order, dim=0).to(shard_of(first).device)
        for index, total in zip(indexes, totals, strict=True):
            norms[index] = total
    return tuple(map(mark_gathered, norms))


def unscale(function: Function, gradients: list[torch.Tensor], found_inf: torch.Tensor, factor: torch.Tensor) -> None:
    """All ranks must learn of an overflow in any shard, to skip the step together."""
    run_on_all_shards(function, True, (gradients, found_inf, factor), {})
    meshes = [each.shard_layout.mesh for each in gradients if isinstance(each, ShardedTensor)]
    if meshes and meshes[0].job.size > 1:
        found = found_inf.to(meshes[0].device)
        dist.all_reduce(found, dist.ReduceOp.MAX, meshes[0].job.group)
        found_inf.copy_(found)
