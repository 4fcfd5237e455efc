"""The sizes that we give DeepSpeed, in elements, unless a config file has its own."""

from collections.abc import Sequence
from typing import Any

from shardwright.planning.tensor_info import TensorInfo


def zero_sizes(infos: Sequence[TensorInfo], shards_params: bool) -> dict[str, Any]:
    elements = sum(info.shape.numel() for info in infos)
    largest = max((info.shape.numel() for info in infos), default=0)
    bucket = max(min(elements, 1 << 25), 1 << 17) // 2 * 2  # its default takes gigabytes; a tiny one fails
    sizes = {"reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
    if shards_params:
        sizes |= {"stage3_prefetch_bucket_size": min(bucket, largest), "stage3_param_persistence_threshold": 0}
        sizes |= {"stage3_max_reuse_distance": min(elements // 8, 10**9), "stage3_max_live_parameters": 10**9}
    return sizes
