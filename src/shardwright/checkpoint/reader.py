"""Verifies and reads boxes of a checkpoint's tensors. The formats differ only in how a box's chunks are found."""

import json
import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from shardwright.checkpoint import datafile, folder, tiling
from shardwright.checkpoint.codec import decode, dtype_named
from shardwright.checkpoint.tiling import Chunk, full_box, slices_within
from shardwright.distributed.mesh import alone
from shardwright.distributed.sharding import Box, FlatShard, Replicated, ShardSpec
from shardwright.nested import raw_bytes

_BLOCK = 1 << 24  # bytes that are buffered at a time


class _Overlap(NamedTuple):
    """What a wanted box has in common with a stored one. A chunk of a flattened tensor is several stored boxes."""

    chunk: Chunk
    stored: Box
    start: int  # the elements of the chunk that come before `stored`
    common: Box


def open_checkpoint(path: Path) -> "Checkpoint":
    version, content = folder.read_manifest(path)
    return _Format1(path, content) if version == 1 else _Format2(path, content)


@contextmanager
def well_formed(path: Path) -> Iterator[None]:
    """Blames the manifest for the errors that reading a malformed one causes."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError, ZeroDivisionError) as error:
        raise folder.damaged(path / folder.MANIFEST, f"is malformed ({type(error).__name__}: {error})") from error


class Checkpoint(ABC):
    """A checkpoint that is open for reading. Only the chunks that are asked for are looked up."""

    at_prepare = False  # it holds the tensors that the models had at `prepare`, and not those at the save

    def __init__(self, path: Path, content: dict[str, Any]) -> None:
        self.path, self.content = path, content
        self.tensors: dict[str, Any] = dict(content["tensors"])
        self._files: dict[int, Path] = {}  # those that were found, with the right size
        self._offsets: dict[tuple[str, Chunk], int] = {}  # of the chunks that have been verified

    @abstractmethod
    def _is_flat(self, name: str) -> bool:
        """Returns whether the tensor's chunks are boxes of the flattened tensor."""

    @abstractmethod
    def _chunks_in(self, name: str, region: Box) -> list[Chunk]:
        """Returns the chunks that meet the region."""

    @abstractmethod
    def _locate(self, name: str, chunk: Chunk) -> tuple[int, int, int]:
        """Returns the chunk's offset in its file, its CRC-32, and the value that this starts from."""

    def _as_stored(self, name: str, box: Box) -> list[tuple[Box, Box]]:
        """Returns the pieces of a box of the full tensor, each with the box where it is stored."""
        return [(box, box)]

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.tensors[name]["shape"])

    def dtype(self, name: str) -> torch.dtype:
        return dtype_named(self.tensors[name]["dtype"])

    def _file(self, rank: int) -> Path:
        if rank not in self._files:
            file, size = self.path / self.content["data"] / folder.data_file(rank), self.content["files"][rank]["size"]
            if not file.is_file():
                raise folder.damaged(file, "is missing")
            if file.stat().st_size != size:
                raise folder.damaged(file, f"is truncated or extended: {file.stat().st_size} bytes, not {size}")
            self._files[rank] = file
        return self._files[rank]

    def verify_file(self, rank: int) -> None:
        """Checks all of a rank's file but its chunks."""
        length, crc32 = self.content["files"][rank]["header"]
        if _crc32(self._file(rank), 0, length) != crc32:
            raise folder.damaged(self._file(rank), "is corrupted in its header")

    def verify(self, name: str, spec: ShardSpec) -> None:
        """Checks the chunks that hold this rank's local shard."""
        itemsize, covered = self.dtype(name).itemsize, 0
        for _, box in (piece for whole in _boxes_of(spec) for piece in self._as_stored(name, whole)):
            for chunk, _, _, common in self._overlaps(name, box):
                covered += common.numel
                if (name, chunk) not in self._offsets:
                    offset, crc32, seed = self._locate(name, chunk)
                    if _crc32(self._file(chunk.rank), offset, chunk.box.numel * itemsize, seed) != crc32:
                        raise folder.damaged(self._file(chunk.rank), f"is corrupted in {name}")
                    self._offsets[name, chunk] = offset
        if covered != spec.numel():
            raise folder.damaged(self.path / folder.MANIFEST, f"does not account for all of {name}")

    def read_into(self, shard: torch.Tensor, name: str, spec: ShardSpec) -> None:
        """Fills this rank's local shard from chunks that have been verified."""
        for box, view in zip(_boxes_of(spec), spec.views(shard), strict=True):
            for piece, stored in self._as_stored(name, box):
                self._read_piece(view.view(box.sizes)[slices_within(box, piece)], name, stored)

    def _read_piece(self, piece: torch.Tensor, name: str, box: Box) -> None:
        dtype = self.dtype(name)
        for chunk, stored, start, common in self._overlaps(name, box):
            target = piece[slices_within(box, common)]
            offset = self._offsets[name, chunk] + start * dtype.itemsize
            with self._file(chunk.rank).open("rb") as file:
                _read_box(target, file, offset, dtype, stored.sizes, slices_within(stored, common))

    def _overlaps(self, name: str, wanted: Box) -> Iterator[_Overlap]:
        shape, flat = full_box(self.shape(name)).sizes, self._is_flat(name)
        for chunk in self._chunks_in(name, _flat_bounds(shape, wanted) if flat else wanted):
            start = 0
            for stored in _unflattened(shape, chunk.box) if flat else [chunk.box]:
                if common := _intersection(stored, wanted):
                    yield _Overlap(chunk=chunk, stored=stored, start=start, common=common)
                start += stored.numel

    def full_tensor(self, name: str) -> torch.Tensor:
        spec = Replicated.unshared(torch.Size(self.shape(name)))
        self.verify(name, spec)
        full = torch.empty(spec.shape, dtype=self.dtype(name), device="cpu")
        self.read_into(full, name, spec)
        return full

    def value(self, tree: Any, package: str = "") -> Any:
        return decode(tree, self.full_tensor, package)

    def rank_state(self, rank: int, name: str, package: str = "") -> Any:
        """Returns a value that one rank stored for itself."""
        return self.value(json.loads(self.full_tensor(f"rank {rank}/{name}.json").numpy().tobytes()), package)


class _Format1(Checkpoint):
    """The manifest lists every chunk, as a range of the flattened tensor."""

    def __init__(self, path: Path, content: dict[str, Any]) -> None:
        super().__init__(path, content)
        self.at_prepare = not content.get("live")
        self._places: dict[tuple[str, Chunk], tuple[int, int, int]] = {}

    def _is_flat(self, name: str) -> bool:
        return True

    def _chunks_in(self, name: str, region: Box) -> list[Chunk]:
        chunks = []
        for rank, start, stop, offset, crc32 in self.tensors[name]["chunks"]:
            if start < region.offsets[0] + region.sizes[0] and region.offsets[0] < stop:
                chunks.append(Chunk(rank, Box((start,), (stop - start,))))
                self._places[name, chunks[-1]] = offset, crc32, 0
        return chunks

    def _locate(self, name: str, chunk: Chunk) -> tuple[int, int, int]:
        return self._places[name, chunk]


class _Format2(Checkpoint):
    """The manifest gives each tensor's tiling, and each file has the index of its own chunks."""

    def __init__(self, path: Path, content: dict[str, Any]) -> None:
        super().__init__(path, content)
        self._rows = {name: number for number, name in enumerate(self.tensors)}
        self._tilings: dict[str, tiling.Tiling] = {}
        self._directories: set[int] = set()  # the ranks whose own tensors have been added to the above

    def _tiling(self, name: str) -> tiling.Tiling:
        if name not in self._tilings:
            self._tilings[name] = tiling.from_json(self.tensors[name], self.content["axes"])
        return self._tilings[name]

    def _is_flat(self, name: str) -> bool:
        return self._tiling(name).flat

    def _chunks_in(self, name: str, region: Box) -> list[Chunk]:
        return self._tiling(name).chunks_in(region)

    def _as_stored(self, name: str, box: Box) -> list[tuple[Box, Box]]:
        return self._tiling(name).as_stored(box)

    def _locate(self, name: str, chunk: Chunk) -> tuple[int, int, int]:
        file, record = self._file(chunk.rank), self.content["files"][chunk.rank]
        row = self._row(chunk.rank, self._rows[name])
        if row.nbytes != chunk.box.numel * self.dtype(name).itemsize:
            raise folder.damaged(file, f"is corrupted in {name}")
        return record["header"][0] + row.offset, row.crc32, datafile.checksum_seed(file, name)

    def _row(self, rank: int, number: int) -> datafile.Row:
        record = self.content["files"][rank]
        row = datafile.read_row(self._file(rank), record, number)
        if row.offset + row.nbytes > record["size"]:
            raise folder.damaged(self._file(rank), "is corrupted in its index")
        return row

    def verify_file(self, rank: int) -> None:
        super().verify_file(rank)
        record = self.content["files"][rank]
        length, crc32 = record["index"]
        if _crc32(self._file(rank), record["size"] - length, length) != crc32:
            raise folder.damaged(self._file(rank), "is corrupted in its index")

    def rank_state(self, rank: int, name: str, package: str = "") -> Any:
        if rank not in self._directories:
            first = len(self.content["tensors"])
            self._add_own(rank, datafile.DIRECTORY, first, "uint8", [self._row(rank, first).nbytes])
            directory = json.loads(self.full_tensor(datafile.DIRECTORY).numpy().tobytes())
            for number, (own, (dtype, shape)) in enumerate(directory.items(), first + 1):
                self._add_own(rank, own, number, dtype, shape)
            self._directories.add(rank)
        return super().rank_state(rank, name, package)

    def _add_own(self, rank: int, name: str, row: int, dtype: str, shape: list[int]) -> None:
        self.tensors[name], self._rows[name] = {"dtype": dtype, "shape": shape}, row
        self._tilings[name] = tiling.in_one_file(dtype_named(dtype), shape, rank, self.content["ranks"])


def _boxes_of(spec: ShardSpec) -> list[Box]:
    return [box if box.sizes else full_box(()) for box in spec.boxes()]


def _intersection(one: Box, other: Box) -> Box | None:
    starts = tuple(map(max, one.offsets, other.offsets))
    stops = map(min, *(map(sum, zip(*box, strict=True)) for box in (one, other)))
    sizes = tuple(stop - start for start, stop in zip(starts, stops, strict=True))
    return Box(starts, sizes) if min(sizes) > 0 else None


def _flat_bounds(shape: tuple[int, ...], box: Box) -> Box:
    """Returns the range of the flattened tensor from the box's first element to its last."""
    first = last = 0
    for extent, offset, size in zip(shape, box.offsets, box.sizes, strict=True):
        first, last = first * extent + offset, last * extent + offset + size - 1
    return Box((first,), (last + 1 - first,))


def _unflattened(shape: tuple[int, ...], flat: Box) -> list[Box]:
    """Returns the boxes that make up a range of the flattened tensor."""
    (start,), (length,) = flat
    return FlatShard(shape=torch.Size(shape), shards=alone(), replicas=alone(), partition=length, offset=-start).boxes()


def _crc32(path: Path, offset: int, length: int, crc32: int = 0) -> int:
    """Returns the checksum of a range of the file, or -1 if the file ends inside it."""
    block = memoryview(bytearray(min(length, 1 << 18)))
    with path.open("rb", buffering=0) as file:
        file.seek(offset)
        while length > 0 and (count := file.readinto(block[:length])):
            crc32, length = zlib.crc32(block[:count], crc32), length - count
    return crc32 if length == 0 else -1


def _read_box(
    target: torch.Tensor,
    file: BinaryIO,
    offset: int,
    dtype: torch.dtype,
    sizes: tuple[int, ...],
    index: tuple[slice, ...],
) -> None:
    """Sets `target` to `stored[index]`, where `stored` has the given sizes and lies in the file at `offset`."""
    row_bytes = math.prod(sizes[1:]) * dtype.itemsize
    offset += index[0].start * row_bytes
    if row_bytes > _BLOCK:
        for number, row in enumerate(target):
            _read_box(row, file, offset + number * row_bytes, dtype, sizes[1:], index[1:])
        return
    file.seek(offset)
    for rows in target.split(_BLOCK // row_bytes):
        direct = rows.is_cpu and rows.dtype == dtype and rows.shape[1:] == sizes[1:] and rows.is_contiguous()
        block = rows if direct else torch.empty((len(rows), *sizes[1:]), dtype=dtype, device="cpu")
        if file.readinto(raw_bytes(block).numpy().data) != block.nbytes:  # type: ignore[attr-defined]
            raise folder.damaged(Path(file.name), "was truncated while it was being read")
        if not direct:
            rows.copy_(block[(slice(None), *index[1:])].to(rows.dtype).contiguous())
