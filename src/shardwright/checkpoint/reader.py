"""Reads runs of elements from a checkpoint. `torch.distributed.checkpoint` works out which chunks hold them."""

import json
import warnings
import zlib
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.futures import Future

from shardwright.checkpoint import folder
from shardwright.checkpoint.codec import decode, dtype_named
from shardwright.checkpoint.writer import ALONE, Run, finished
from shardwright.nested import raw_bytes

_BLOCK = 1 << 24  # bytes that are read at a time


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path, self.content = path, folder.read_manifest(path)
        self.tensors: dict[str, Any] = self.content["tensors"]
        self.sound: set[Any] = set()  # files, and chunks, that have been verified

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.tensors[name]["shape"])

    def dtype(self, name: str) -> torch.dtype:
        return dtype_named(self.tensors[name]["dtype"])

    def file(self, rank: int) -> Path:
        return self.path / self.content["data"] / folder.data_file(rank)

    def verify_file(self, rank: int) -> None:
        if rank in self.sound:
            return
        file, facts = self.file(rank), self.content["files"][rank]
        if not file.is_file():
            raise folder.damaged(file, "is missing")
        if file.stat().st_size != facts["size"]:
            raise folder.damaged(file, f"is truncated or extended: {file.stat().st_size} bytes, not {facts['size']}")
        if _crc32(file, 0, facts["header"][0]) != facts["header"][1]:
            raise folder.damaged(file, "is corrupted in its header")
        self.sound.add(rank)

    def verify(self, name: str, span: tuple[int, int] | None = None) -> None:
        """Checks the chunks that hold these elements."""
        start, stop = span or (0, torch.Size(self.shape(name)).numel())
        size, covered = self.dtype(name).itemsize, 0
        for rank, first, last, offset, crc in self.tensors[name]["chunks"]:
            covered += max(min(last, stop) - max(first, start), 0)
            if first < stop and start < last and (name, first) not in self.sound:
                self.verify_file(rank)
                if _crc32(self.file(rank), offset, (last - first) * size) != crc:
                    raise folder.damaged(self.file(rank), f"is corrupted in {name}")
                self.sound.add((name, first))
        if covered != stop - start:
            raise folder.damaged(self.path / folder.MANIFEST, f"does not account for all of {name}")

    def read(self, wanted: dict[str, Run]) -> None:
        """Fills each run's elements, which have been verified."""
        warnings.filterwarnings("ignore", ALONE)
        dcp.load({}, storage_reader=_Reader(self, wanted), planner=_Planner(wanted), no_dist=True)

    def whole(self, name: str) -> torch.Tensor:
        self.verify(name)
        value = torch.empty(self.shape(name), dtype=self.dtype(name), device="cpu")
        for rank, start, stop, offset, _ in self.tensors[name]["chunks"]:
            _read_into(value.view(-1)[start:stop], self.file(rank), offset)
        return value

    def value(self, tree: Any, package: str = "") -> Any:
        return decode(tree, self.whole, package)

    def json(self, name: str) -> Any:
        return json.loads(self.whole(name).numpy().tobytes())


def _crc32(path: Path, offset: int, length: int) -> int:
    crc, block = 0, memoryview(bytearray(min(length, 1 << 20)))
    with path.open("rb", buffering=0) as file:
        file.seek(offset)
        while length > 0 and (count := file.readinto(block[:length])):
            crc, length = zlib.crc32(block[:count], crc), length - count
    return crc if length == 0 else -1


def _read_into(elements: torch.Tensor, path: Path, offset: int) -> None:
    with path.open("rb") as file:
        file.seek(offset)
        if file.readinto(raw_bytes(elements).numpy().data) != elements.nbytes:
            raise folder.damaged(path, "was truncated while it was being read")


class _Planner(dcp.DefaultLoadPlanner):
    def __init__(self, wanted: dict[str, Run]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.wanted = wanted

    def create_local_plan(self) -> dcp.LoadPlan:
        stored: Any = self.metadata.state_dict_metadata  # type: ignore[union-attr]
        runs = ((name, run) for name, run in self.wanted.items() if len(run.elements))
        items = (create_read_items_for_chunk_list(name, stored[name], [run.chunk]) for name, run in runs)
        return dcp.LoadPlan([item for some in items for item in some])


class _Reader(dcp.StorageReader):
    def __init__(self, checkpoint: Checkpoint, wanted: dict[str, Run]) -> None:
        self.checkpoint, self.wanted = checkpoint, wanted

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        stored: dict[str, Any] = {}
        for name in self.wanted:
            spans = (chunk[1:3] for chunk in self.checkpoint.tensors[name]["chunks"])
            chunks = [ChunkStorageMetadata(torch.Size([start]), torch.Size([stop - start])) for start, stop in spans]
            length = torch.Size([torch.Size(self.checkpoint.shape(name)).numel()])
            stored[name] = TensorStorageMetadata(TensorProperties(self.checkpoint.dtype(name)), length, chunks)
        return dcp.Metadata(stored)

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        for item in plan.items:
            name = item.storage_index.fqn
            rank, _, _, offset, _ = self.checkpoint.tensors[name]["chunks"][item.storage_index.index]
            dtype = self.checkpoint.dtype(name)
            offset += item.storage_offsets[0] * dtype.itemsize
            for target in self.wanted[name].elements.narrow(0, item.dest_offsets[0], item.lengths[0]).split(_BLOCK):
                direct = target.is_cpu and target.dtype == dtype
                block = target if direct else torch.empty(len(target), dtype=dtype, device="cpu")
                _read_into(block, self.checkpoint.file(rank), offset)
                if not direct:
                    target.copy_(block.to(target.dtype))
                offset += block.nbytes
        return finished(None)

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        return plans

    def set_up_storage_reader(self, metadata: dcp.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """The manifest has been read already."""

    def reset(self, checkpoint_id: Any = None) -> None:
        """A reader serves one checkpoint."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False
