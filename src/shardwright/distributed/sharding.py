"""Shard specs: which elements of a tensor each rank holds.

- The *full tensor* is the one that plain PyTorch would have.
- A *box* is a block of it, given by an offset and a size in each dimension.
- A rank's *local shard* is the elements of its boxes, one box after the other, each in row-major order. Only a
  `SplitShard` lays its boxes side by side.

Loading, checkpoints, clipping, the EMA and the memory plan know an engine by its specs alone.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
import torch.distributed as dist

from shardwright.distributed.mesh import Mesh, MeshDim, alone

EVEN_ENOUGH = 1.05  # the largest shard over an even share


class Box(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def slices(self) -> tuple[slice, ...]:
        """Takes the box out of the full tensor."""
        return tuple(slice(offset, offset + size) for offset, size in zip(self.offsets, self.sizes, strict=True))


class Split(NamedTuple):
    """How tensor parallelism cuts a tensor. Each rank takes an equal part of every section, and joins its parts."""

    dim: int
    sections: tuple[int, ...]  # their lengths along `dim`: one, or several for a fused projection

    def part_shape(self, shape: Sequence[int], ranks: int) -> torch.Size:
        return torch.Size(size // ranks if dim == self.dim else size for dim, size in enumerate(shape))

    def runs(self, ranks: int, rank: int, start: int, stop: int) -> list[tuple[int, int]]:
        """Returns where a range of the rank's part lies along `dim` of the full tensor, as starts and lengths."""
        runs, in_full, in_part = [], 0, 0
        for section in self.sections:
            length = section // ranks
            first, last = max(start - in_part, 0), min(stop - in_part, length)
            if first < last:
                runs.append((in_full + rank * length + first, last - first))
            in_full, in_part = in_full + section, in_part + length
        return runs


@dataclass(frozen=True, kw_only=True)
class ShardSpec(ABC):
    """How one tensor lies on the ranks. An `index` is a rank of `shards`; by default, this one."""

    shape: torch.Size  # of the full tensor
    shards: MeshDim  # the ranks that split one copy
    replicas: MeshDim  # the ranks that hold the same elements as this one

    is_sharded: ClassVar[bool] = True  # also on one rank, where the engine still keeps the tensor in its own form
    cuts_tensors: ClassVar[bool] = True  # a rank may hold a part of the tensor, and not only all or nothing

    @classmethod
    def even(cls, shape: torch.Size, mesh: Mesh) -> "ShardSpec":
        """Returns the spec of this kind that spreads the tensor most evenly."""
        raise NotImplementedError(f"{cls.__name__} depends on the other tensors, so the engine chooses it")

    @classmethod
    def leading(cls, shape: torch.Size, mesh: Mesh) -> "ShardSpec":
        """Returns the spec of this kind whose local shards are contiguous in the full tensor."""
        return cls.even(shape, mesh)

    @abstractmethod
    def boxes(self, index: int | None = None) -> list[Box]:
        """Returns the boxes that the rank holds, in the order of its local shard. None of them is empty."""

    @abstractmethod
    def select(self, full: torch.Tensor, index: int | None = None) -> torch.Tensor:
        """Returns the rank's local shard of a full tensor. It is a view if `full` is contiguous and it is one piece."""

    def put(self, full: torch.Tensor, shard: torch.Tensor, index: int | None = None) -> None:
        """Writes the rank's local shard, in any shape, to its place in a contiguous full tensor."""
        place = self.select(full, index)
        place.copy_(shard.reshape(place.shape))

    def views(self, shard: torch.Tensor) -> list[torch.Tensor]:
        """Returns a view of this rank's local shard for each of its boxes, in the box's shape."""
        boxes = self.boxes()
        pieces = shard.view(-1).split([box.numel for box in boxes]) if len(boxes) > 1 else [shard]
        return [piece.view(box.sizes) for box, piece in zip(boxes, pieces, strict=False)]

    def numel(self, index: int | None = None) -> int:
        return sum(box.numel for box in self.boxes(index))

    @property
    def padded_numel(self) -> int:
        """The elements that each rank makes room for, since collectives send shards of one length."""
        return self.numel(0)

    @property
    def norm_group(self) -> dist.ProcessGroup | None:
        """The ranks over which the tensor's norm is summed, or None if this rank can work it out alone."""
        return self.shards.group if self.shards.size > 1 else None

    def _index(self, index: int | None) -> int:
        return self.shards.rank if index is None else index


@dataclass(frozen=True, kw_only=True)
class Replicated(ShardSpec):
    """Every rank holds the full tensor."""

    is_sharded = cuts_tensors = False

    @classmethod
    def even(cls, shape: torch.Size, mesh: Mesh) -> "Replicated":
        return cls(shape=shape, shards=mesh.alone, replicas=mesh.job)

    @classmethod
    def unshared(cls, shape: torch.Size) -> "Replicated":
        """Returns the spec of a tensor that is not prepared, so that other ranks may have other values."""
        return cls(shape=shape, shards=alone(), replicas=alone())

    def boxes(self, index: int | None = None) -> list[Box]:
        return _flat_boxes(self.shape, 0, self.shape.numel())

    def select(self, full: torch.Tensor, index: int | None = None) -> torch.Tensor:
        return full


@dataclass(frozen=True, kw_only=True)
class DimShard(ShardSpec):
    """The tensor is cut along one dimension, as by DTensor's `Shard(dim)`. FSDP shards in this way."""

    dim: int

    @classmethod
    def even(cls, shape: torch.Size, mesh: Mesh) -> "DimShard":
        """Cuts rows, unless they are too few to go round.

        FSDP takes another dimension only if the number of shards divides it.
        """
        count, dim = mesh.shard.size, 0
        if math.ceil(shape[0] / count) * count > EVEN_ENOUGH * shape[0]:
            dim = next((other for other, size in enumerate(shape) if size % count == 0), 0)
        return cls(shape=shape, shards=mesh.shard, replicas=mesh.replicate, dim=dim)

    @classmethod
    def leading(cls, shape: torch.Size, mesh: Mesh) -> "DimShard":
        return cls(shape=shape, shards=mesh.shard, replicas=mesh.replicate, dim=0)

    def _extent(self, index: int | None) -> tuple[int, int]:
        """Returns the start and the length along `dim`."""
        size = self.shape[self.dim]
        length = math.ceil(size / self.shards.size)
        start = min(self._index(index) * length, size)
        return start, min(length, size - start)

    def boxes(self, index: int | None = None) -> list[Box]:
        offsets, sizes = [0] * len(self.shape), list(self.shape)
        offsets[self.dim], sizes[self.dim] = self._extent(index)
        return [] if 0 in sizes else [Box(tuple(offsets), tuple(sizes))]

    def select(self, full: torch.Tensor, index: int | None = None) -> torch.Tensor:
        return full.narrow(self.dim, *self._extent(index))

    def numel(self, index: int | None = None) -> int:
        return self.shape.numel() // max(self.shape[self.dim], 1) * self._extent(index)[1]


@dataclass(frozen=True, kw_only=True)
class SplitShard(ShardSpec):
    """Tensor parallelism gives each of its ranks a *part* of the tensor, and FSDP shards that.

    The rank at `index` holds shard `index // parts` of part `index % parts`. That is a box for each section that it
    meets, joined along the split's dimension.
    """

    split: Split
    parts: int
    part: DimShard  # how each part is sharded

    @classmethod
    def of(cls, shape: torch.Size, split: Split, part: ShardSpec, mesh: Mesh) -> "SplitShard":
        assert isinstance(part, DimShard)
        parts = mesh.tensor.size
        return cls(shape=shape, shards=mesh.model, replicas=mesh.copies, split=split, parts=parts, part=part)

    def by_part(self, mesh: Mesh) -> "SplitShard":
        """Returns the spec of the tensor while FSDP has gathered it, so that each rank holds its whole part."""
        part = DimShard(shape=self.part.shape, shards=mesh.alone, replicas=mesh.loss, dim=0)
        return replace(self, shards=mesh.tensor, replicas=mesh.loss, part=part)

    def boxes(self, index: int | None = None) -> list[Box]:
        shard, part = divmod(self._index(index), self.parts)
        dim, boxes = self.split.dim, []
        for offsets, sizes in self.part.boxes(shard):
            for start, length in self.split.runs(self.parts, part, offsets[dim], offsets[dim] + sizes[dim]):
                boxes.append(Box(with_entry(offsets, dim, start), with_entry(sizes, dim, length)))
        return boxes

    def select(self, full: torch.Tensor, index: int | None = None) -> torch.Tensor:
        pieces = [full[box.slices] for box in self.boxes(index)]
        if not pieces:
            return full[Box((0,) * full.ndim, self.part.shape).slices].narrow(self.part.dim, 0, 0)
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, self.split.dim)

    def put(self, full: torch.Tensor, shard: torch.Tensor, index: int | None = None) -> None:
        for box, view in zip(self.boxes(index), self.views(shard.contiguous(), index), strict=True):
            full[box.slices].copy_(view)

    def views(self, shard: torch.Tensor, index: int | None = None) -> list[torch.Tensor]:
        boxes, dim = self.boxes(index), self.split.dim
        lengths = [box.sizes[dim] for box in boxes]
        return list(shard.view(with_entry(boxes[0].sizes, dim, sum(lengths))).split(lengths, dim)) if boxes else []

    def numel(self, index: int | None = None) -> int:
        return self.part.numel(self._index(index) // self.parts)


def with_entry(values: Sequence[int], dim: int, value: int) -> tuple[int, ...]:
    return (*values[:dim], value, *values[dim + 1 :])


def fsdp_shard(spec: ShardSpec) -> DimShard | None:
    """Returns how FSDP cuts what it is given of the tensor, or None if it is given nothing."""
    if isinstance(spec, SplitShard):
        return spec.part
    return spec if isinstance(spec, DimShard) else None


@dataclass(frozen=True, kw_only=True)
class FlatShard(ShardSpec):
    """The flattened tensor lies in a buffer that is cut into equal partitions. ZeRO shards in this way."""

    partition: int  # elements of the buffer that each rank holds
    offset: int = 0  # of the tensor in the buffer

    @classmethod
    def even(cls, shape: torch.Size, mesh: Mesh) -> "FlatShard":
        partition = -(-shape.numel() // mesh.shard.size)
        return cls(shape=shape, shards=mesh.shard, replicas=mesh.replicate, partition=partition)

    def _range(self, index: int | None) -> tuple[int, int]:
        start, total = self._index(index) * self.partition - self.offset, self.shape.numel()
        return min(max(start, 0), total), min(max(start + self.partition, 0), total)

    def boxes(self, index: int | None = None) -> list[Box]:
        return _flat_boxes(self.shape, *self._range(index))

    def select(self, full: torch.Tensor, index: int | None = None) -> torch.Tensor:
        return full.reshape(-1)[slice(*self._range(index))]

    def numel(self, index: int | None = None) -> int:
        start, stop = self._range(index)
        return stop - start

    @property
    def padded_numel(self) -> int:
        return min(self.partition, self.shape.numel())


@dataclass(frozen=True, kw_only=True)
class Owned(ShardSpec):
    """One rank holds the full tensor, and the others nothing of it. fairscale shards in this way."""

    owner: int
    cuts_tensors = False

    def boxes(self, index: int | None = None) -> list[Box]:
        return _flat_boxes(self.shape, 0, self.shape.numel()) if self._index(index) == self.owner else []

    def select(self, full: torch.Tensor, index: int | None = None) -> torch.Tensor:
        return full if self._index(index) == self.owner else full.reshape(-1)[:0]

    @property
    def padded_numel(self) -> int:
        return self.numel()


def _flat_boxes(shape: tuple[int, ...], start: int, stop: int) -> list[Box]:
    """Returns the boxes that make up a range of the flattened tensor: at most 2 * ndim - 1."""
    if stop <= start:
        return []
    if not shape:
        return [Box((), ())]
    inner = tuple(shape[1:])
    row = math.prod(inner)

    def within(number: int, begin: int, end: int) -> list[Box]:
        return [Box((number, *box.offsets), (1, *box.sizes)) for box in _flat_boxes(inner, begin, end)]

    first, last = -(-start // row), stop // row  # the rows between them are complete
    if first > last:
        return within(last, start % row, stop % row)
    boxes = within(first - 1, start % row, row) if start % row else []
    if last > first:
        boxes.append(Box((first, *(0 for _ in inner)), (last - first, *inner)))
    return boxes + within(last, 0, stop % row)
