"""Makes whole parameters from the ranks' shards, and writes their values back. It knows an engine by its specs."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn

from shardwright.engines.base import ParamInfo
from shardwright.engines.full_tensors import write
from shardwright.errors import ShardwrightError
from shardwright.nested import raw_bytes
from shardwright.paths import display_path

BUCKET_BYTES = 1 << 27  # gathered by one collective, unless a single tensor is larger
_ALIGNMENT = 16  # of a shard in its bucket, so that it can be viewed in any dtype


def allocate(info: ParamInfo, device: torch.device) -> torch.Tensor:
    """Returns memory for the full value, for `gather_into` to fill. Of an unsharded parameter, it is the value."""
    if info.spec.is_sharded:
        return torch.empty(info.shape, dtype=info.dtype, device=device)
    if info.format.library_owned and info.tensor.device != device:
        raise ShardwrightError(
            f"{display_path(info.path)} is quantized, so unsharded() cannot move it to {device}.", "Leave device= out."
        )
    return info.engine.local_shard(info).to(device)


def gather_into(fulls: dict[ParamInfo, torch.Tensor]) -> None:
    """Fills the tensors of the sharded parameters, with one all-gather for each bucket. All ranks call it."""
    sharded = [info for info in fulls if info.spec.is_sharded]
    for bucket in _buckets(sorted(sharded, key=lambda info: info.split is None)):
        shards, device = bucket[0].spec.shards, bucket[0].engine.mesh.device
        sizes = [_padded_bytes(info) for info in bucket]
        mine = torch.zeros(sum(sizes), dtype=torch.uint8, device=device)
        for info, place in zip(bucket, mine.split(sizes), strict=True):
            shard = raw_bytes(info.engine.local_shard(info))
            place[: len(shard)].copy_(shard)
        everyone = [mine]
        if shards.size > 1:
            everyone = list(mine.new_empty(shards.size, len(mine)))
            dist.all_gather(everyone, mine, shards.group)
        for index, theirs in enumerate(everyone):
            for info, piece in zip(bucket, theirs.split(sizes), strict=True):
                full, spec = fulls[info], info.spec
                spec.put(full, piece[: spec.numel(index) * full.itemsize].view(full.dtype), index)


def whole_parameter(info: ParamInfo, full: torch.Tensor) -> torch.Tensor:
    """Returns the parameter that the model has in place of the engine's."""
    if info.packing:
        return info.packing.from_bytes(full)
    if info.format.library_owned and not info.spec.is_sharded:
        return info.tensor  # frozen, and in the form that its library needs
    whole = nn.Parameter(full, info.tensor.requires_grad)
    vars(whole).update(info.engine.additions.param_attributes.get(info, {}))
    return whole


def write_back(info: ParamInfo, whole: torch.Tensor) -> None:
    """Gives the engine's parameter this rank's part of a whole one. Call it inside the engine's `editing`."""
    write(info, whole.detach())


def _padded_bytes(info: ParamInfo) -> int:
    return -(-info.spec.padded_numel * info.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


def _holders(info: ParamInfo) -> tuple[object, int]:
    return info.engine, info.spec.shards.size


def _buckets(infos: list[ParamInfo]) -> Iterator[list[ParamInfo]]:
    bucket: list[ParamInfo] = []
    size = 0
    for info in infos:
        if not info.shape.numel():
            continue
        if bucket and (size + info.nbytes > BUCKET_BYTES or _holders(info) != _holders(bucket[0])):
            yield bucket
            bucket, size = [], 0
        bucket.append(info)
        size += info.nbytes
    if bucket:
        yield bucket
