"""The rule by which a stored tensor is divided among the ranks' files. docs/checkpoints.md has its stored form.

- A *chunk* is the box of a tensor that one rank's file holds.
- An *axis* is a row of ranks at equal distances, such as those that shard one copy of a model.
- A *cut* slices a box along one dimension, and deals the slices out along an axis.
- A tensor's *tiling* is its cuts, each applied to the slices of the one before. The last divides the writing of a
  shard among its replicas, and the others follow the shard spec.
- Tensor parallelism gives a rank a part of each section of a fused projection. So that this is one box, such a tensor
  is stored *regrouped*: the first rank's parts of all sections, then the second's, and so on.

A tiling has the same size on any number of ranks, and the chunks of a region follow from it by arithmetic.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from shardwright.checkpoint.codec import dtype_named
from shardwright.distributed.mesh import MeshDim
from shardwright.distributed.sharding import (
    Box,
    DimShard,
    FlatShard,
    Owned,
    Replicated,
    ShardSpec,
    Split,
    SplitShard,
    with_entry,
)
from shardwright.log import dtype_text

_PIECE = 1 << 22  # bytes; replicas divide a shard no finer, so that more replicas do not make more chunks


class Axis(NamedTuple):
    size: int
    stride: int  # between the job ranks of two neighbours


class Chunk(NamedTuple):
    rank: int
    box: Box


_ONE_RANK = Axis(size=1, stride=1)


@dataclass(frozen=True, kw_only=True)
class Cut:
    axis: Axis
    dim: int
    length: int  # of a slice
    skip: int = 0  # by how much the first slice is shorter
    first: int = 0  # the position on the axis that gets the first slice; the others follow, and wrap around

    def slice_of(self, box: Box, number: int) -> Box:
        """Returns one slice of the box, which is empty if it lies past the end."""
        start = max(number * self.length - self.skip, 0)
        stop = min((number + 1) * self.length - self.skip, box.sizes[self.dim])
        offsets, sizes = list(box.offsets), list(box.sizes)
        offsets[self.dim] += start
        sizes[self.dim] = max(stop - start, 0)
        return Box(tuple(offsets), tuple(sizes))

    def slices_in(self, box: Box, region: Box) -> range:
        """Returns the numbers of the box's slices that meet the region."""
        start = region.offsets[self.dim] - box.offsets[self.dim]
        stop = min(start + region.sizes[self.dim], box.sizes[self.dim])
        return range((max(start, 0) + self.skip) // self.length, (stop - 1 + self.skip) // self.length + 1)

    def rank_of(self, number: int) -> int:
        """Returns what this cut adds to the job rank of a slice's writer."""
        return (self.first + number) % self.axis.size * self.axis.stride

    def number_at(self, rank: int) -> int:
        return (rank // self.axis.stride - self.first) % self.axis.size


@dataclass(frozen=True, kw_only=True)
class Tiling:
    dtype: torch.dtype
    shape: tuple[int, ...]
    flat: bool = False  # the cuts and the chunks are those of the flattened tensor
    cuts: tuple[Cut, ...]
    sections: tuple[int, ...] = ()  # of a tensor that is regrouped, for the dimension and the ranks of its first cut

    @property
    def bounds(self) -> Box:
        """The box that the first cut applies to."""
        return full_box((math.prod(self.shape),) if self.flat else self.shape)

    @property
    def first_rank(self) -> int:
        """The rank that writes the tensor's first element."""
        return sum(cut.rank_of(0) for cut in self.cuts)

    def chunks_in(self, region: Box) -> list[Chunk]:
        """Returns the chunks that meet a region of `bounds`, without looking at any other."""
        chunks = [Chunk(0, self.bounds)]
        for cut in self.cuts:
            chunks = [
                Chunk(rank + cut.rank_of(number), cut.slice_of(box, number))
                for rank, box in chunks
                for number in cut.slices_in(box, region)
            ]
        return chunks

    def shard_of(self, rank: int) -> Box:
        """Returns the box that the rank holds."""
        box = self.bounds
        for cut in self.cuts[:-1] or self.cuts:
            box = cut.slice_of(box, cut.number_at(rank))
        return box

    def as_stored(self, box: Box) -> list[tuple[Box, Box]]:
        """Returns the pieces of a box of the full tensor, each with the box where it is stored."""
        if not self.sections:
            return [(box, box)]
        dim, ranks, pieces, stored = self.cuts[0].dim, self.cuts[0].axis.size, [], 0
        split = Split(dim, self.sections)
        for rank in range(ranks):
            for start, length in split.runs(ranks, rank, 0, self.shape[dim] // ranks):
                first, stop = max(start, box.offsets[dim]), min(start + length, box.offsets[dim] + box.sizes[dim])
                if first < stop:
                    sizes = with_entry(box.sizes, dim, stop - first)
                    here, there = (with_entry(box.offsets, dim, at) for at in (first, stored + first - start))
                    pieces.append((Box(here, sizes), Box(there, sizes)))
                stored += length
        return pieces

    def chunk_of(self, rank: int) -> Box | None:
        """Returns the box that the rank writes, if it writes any."""
        box, writer = self.bounds, 0
        for cut in self.cuts:
            box = cut.slice_of(box, cut.number_at(rank))
            writer += cut.rank_of(cut.number_at(rank))
        return box if writer == rank and box.numel else None


def full_box(shape: Sequence[int]) -> Box:
    """Returns the box of a full tensor. A scalar counts as a vector of one element."""
    sizes = tuple(shape) or (1,)
    return Box((0,) * len(sizes), sizes)


def slices_within(outer: Box, inner: Box) -> tuple[slice, ...]:
    """Returns the index that takes `inner` out of a tensor which holds `outer`."""
    starts = [offset - origin for offset, origin in zip(inner.offsets, outer.offsets, strict=True)]
    return tuple(slice(start, start + size) for start, size in zip(starts, inner.sizes, strict=True))


def tiling_of(spec: ShardSpec, dtype: torch.dtype, replicas_agree: bool) -> Tiling:
    """Returns the tiling in which the first replica writes each shard. `balance` then shares that out."""
    shape, shards = tuple(spec.shape), _axis_of(spec.shards)
    rows = max(full_box(shape).sizes[0], 1)
    by_part: tuple[Cut, ...] = ()
    sections: tuple[int, ...] = ()
    if isinstance(spec, SplitShard):
        dim = spec.split.dim
        by_part = (Cut(axis=Axis(size=spec.parts, stride=1), dim=dim, length=spec.part.shape[dim]),)
        cut = _cut_of(spec.part)
        sections = spec.split.sections if len(spec.split.sections) > 1 else ()
    elif isinstance(spec, DimShard):
        cut = _cut_of(spec)
    elif isinstance(spec, FlatShard):
        length = max(spec.partition, 1)
        cut = Cut(axis=shards, dim=0, length=length, skip=spec.offset % length, first=spec.offset // length)
    elif isinstance(spec, Owned):
        cut = Cut(axis=shards, dim=0, length=rows, first=spec.owner)
    else:
        assert isinstance(spec, Replicated), spec
        cut = Cut(axis=shards, dim=0, length=rows)
    flat = isinstance(spec, FlatShard)
    replicas = _axis_of(spec.replicas) if replicas_agree else _ONE_RANK
    undivided = Cut(axis=replicas, dim=0, length=max(math.prod(shape), 1) if flat else rows)
    return Tiling(dtype=dtype, shape=shape, flat=flat, cuts=(*by_part, cut, undivided), sections=sections)


def _cut_of(spec: DimShard) -> Cut:
    length = max(math.ceil(spec.shape[spec.dim] / spec.shards.size), 1)
    return Cut(axis=_axis_of(spec.shards), dim=spec.dim, length=length)


def in_one_file(dtype: torch.dtype, shape: Sequence[int], rank: int, ranks: int) -> Tiling:
    """Returns the tiling of a tensor that one rank writes alone."""
    cut = Cut(axis=Axis(size=ranks, stride=1), dim=0, length=max(full_box(shape).sizes[0], 1), first=rank)
    return Tiling(dtype=dtype, shape=tuple(shape), cuts=(cut,))


def _axis_of(ranks: MeshDim) -> Axis:
    """Replicas that lie along two dimensions of the mesh are no row, and there the first row of them writes."""
    if ranks.size == 1:
        return _ONE_RANK
    members = ranks.job_ranks
    stride = members[1] - members[0]
    size = next((n for n in range(2, ranks.size) if members[n] - members[n - 1] != stride), ranks.size)
    return Axis(size=size, stride=stride)


def balance(tilings: dict[str, Tiling]) -> dict[str, Tiling]:
    """Shares out the writing: large shards are cut into pieces, and replicas take the pieces in turn, largest first."""
    pieces: list[tuple[int, str, int, Cut]] = []
    for name, tiling in tilings.items():
        if len(tiling.cuts) == 1 or tiling.cuts[-1].axis.size == 1 or 0 in tiling.shape:
            continue
        *by_spec, by_replica = tiling.cuts
        sizes = list(tiling.bounds.sizes)
        for cut in by_spec:
            sizes[cut.dim] = min(sizes[cut.dim], cut.length)
        nbytes = math.prod(sizes) * tiling.dtype.itemsize
        wanted = min(by_replica.axis.size, max(nbytes // _PIECE, 1))
        dim = next((dim for dim, size in enumerate(sizes) if size >= wanted), sizes.index(max(sizes)))
        length = math.ceil(sizes[dim] / wanted)
        count = math.ceil(sizes[dim] / length)
        pieces.append((nbytes // count, name, count, replace(by_replica, dim=dim, length=length)))
    balanced = dict(tilings)
    dealt: Counter[Axis] = Counter()
    for _, name, count, cut in sorted(pieces, key=lambda piece: -piece[0]):
        turn = replace(cut, first=dealt[cut.axis] % cut.axis.size)
        balanced[name] = replace(tilings[name], cuts=(*tilings[name].cuts[:-1], turn))
        dealt[cut.axis] += count
    return balanced


def to_json(tilings: dict[str, Tiling]) -> dict[str, Any]:
    """Returns the manifest's `axes` and `tensors`. Only the few axes mention the number of ranks."""
    axes: dict[Axis, int] = {}
    tensors = {}
    for name, tiling in tilings.items():
        cuts = [[axes.setdefault(cut.axis, len(axes)), cut.dim, cut.length, cut.skip, cut.first] for cut in tiling.cuts]
        cuts[0] += tiling.sections  # here, where a reader that knows no sections fails on them
        tensors[name] = {"dtype": dtype_text(tiling.dtype), "shape": tiling.shape, "flat": tiling.flat, "cuts": cuts}
    return {"axes": list(axes), "tensors": tensors}


def from_json(entry: dict[str, Any], axes: list[list[int]]) -> Tiling:
    cuts = tuple(
        Cut(axis=Axis(*axes[axis]), dim=dim, length=length, skip=skip, first=first)
        for axis, dim, length, skip, first, *_ in entry["cuts"]
    )
    dtype, sections = dtype_named(entry["dtype"]), tuple(entry["cuts"][0][5:])
    return Tiling(dtype=dtype, shape=tuple(entry["shape"]), flat=entry["flat"], cuts=cuts, sections=sections)
