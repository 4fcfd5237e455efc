"""Finds parameters that are tied by their memory alone, as `nn.Parameter(other.t())` and `a.data = b.data` tie them."""

from itertools import combinations
from typing import NamedTuple

import torch

from shardwright.paths import display_path
from shardwright.planning.formats import DENSE
from shardwright.planning.tensor_info import TensorInfo


class Overlap(NamedTuple):
    """Two parameters with elements in common, of which at least one trains."""

    first: TensorInfo
    second: TensorInfo

    def __str__(self) -> str:
        return f"{display_path(self.second.path)} shares its memory with {display_path(self.first.path)}"

    @property
    def stays_in_place(self) -> bool:
        """Whether neither is moved or cast, which would part them in plain PyTorch too."""
        return all((info.tensor.device, info.tensor.dtype) == (info.device, info.dtype) for info in self)


def find_overlaps(tensors: list[TensorInfo]) -> list[Overlap]:
    by_storage: dict[torch.UntypedStorage, list[TensorInfo]] = {}
    for info in tensors:
        if info.kind == "parameter" and type(info.tensor) is torch.nn.Parameter and info.format is DENSE:
            by_storage.setdefault(info.tensor.untyped_storage(), []).append(info)
    pairs = (pair for infos in by_storage.values() for run in _runs(infos) for pair in combinations(run, 2))
    return [Overlap(*pair) for pair in pairs if any(info.trains for info in pair) and _meet(*pair)]


def _extent(info: TensorInfo) -> range:
    """Returns the bytes of the storage from the tensor's first element to its last."""
    tensor = info.tensor
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = int(tensor.storage_offset()) * tensor.itemsize
    return range(start, start + (last + 1) * tensor.itemsize)


def _runs(infos: list[TensorInfo]) -> list[list[TensorInfo]]:
    """Groups the tensors of one storage whose extents touch, so that those of a flat buffer are never paired."""
    if len(infos) < 2:
        return []
    runs: list[list[TensorInfo]] = []
    end = 0
    for info in sorted((info for info in infos if info.tensor.numel()), key=lambda info: _extent(info).start):
        if _extent(info).start >= end:
            runs.append([])
        runs[-1].append(info)
        end = max(end, _extent(info).stop)
    return runs


def _meet(first: TensorInfo, second: TensorInfo) -> bool:
    """Whether they have a byte in common. Column slices of one matrix lie among each other, and have none."""
    if first.tensor.storage_offset() == second.tensor.storage_offset() and first.tensor.dtype == second.tensor.dtype:
        return True
    start = min(_extent(first).start, _extent(second).start)
    marks = torch.zeros(max(_extent(first).stop, _extent(second).stop) - start, dtype=torch.bool, device="cpu")

    def bytes_of(info: TensorInfo) -> torch.Tensor:
        tensor, size = info.tensor, info.tensor.itemsize
        strides = [stride * size for stride in tensor.stride()]
        return marks.as_strided((*tensor.shape, size), (*strides, 1), _extent(info).start - start)

    bytes_of(first).fill_(True)
    return bool(bytes_of(second).any())
