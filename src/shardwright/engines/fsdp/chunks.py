"""Describes a shard of several boxes to `torch.distributed.checkpoint`, which would take a DTensor's for one."""

from typing import Any

import torch

from shardwright.distributed.sharding import ShardSpec


def chunks_of(spec: ShardSpec) -> list[Any]:
    from torch.distributed.checkpoint import ChunkStorageMetadata

    return [ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes)) for box in spec.boxes()]


def write_items(fqn: str, spec: ShardSpec, dtype: torch.dtype) -> list[Any]:
    from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

    return [
        WriteItem(
            index=MetadataIndex(fqn, chunk.offsets),
            type=WriteItemType.SHARD,
            tensor_data=TensorWriteData(chunk=chunk, properties=TensorProperties(dtype), size=spec.shape),
        )
        for chunk in chunks_of(spec)
    ]
