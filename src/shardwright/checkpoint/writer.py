"""Writes each rank's runs of elements through `torch.distributed.checkpoint`, with no pickle on the disk."""

import json
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from shardwright.checkpoint import folder
from shardwright.checkpoint.tensorfile import in_file_order, write_tensors
from shardwright.distributed.control import ControlChannel
from shardwright.log import dtype_text

ALONE = "torch.distributed is (disabled|unavailable)"  # what it warns of in one process


@dataclass
class Run:
    """Consecutive elements of a tensor, in row-major order. Every engine's shard is one."""

    shape: tuple[int, ...]
    start: int
    elements: torch.Tensor

    @property
    def chunk(self) -> ChunkStorageMetadata:
        return ChunkStorageMetadata(torch.Size([self.start]), self.elements.shape)


class Share(dict[str, Run]):
    """What this rank writes."""

    def add(self, name: str, shape: Any, start: int, elements: torch.Tensor) -> None:
        self[name] = Run(tuple(shape), start, elements.detach().as_subclass(torch.Tensor).reshape(-1))

    def add_whole(self, tensor: torch.Tensor, name: str) -> str:
        while name in self:
            name += "+"
        self.add(name, tensor.shape, 0, tensor)
        return name

    def add_json(self, name: str, tree: Any) -> None:
        self.add_whole(torch.frombuffer(bytearray(json.dumps(tree).encode()), dtype=torch.uint8), name)


def finished(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future


def write(share: Share, path: Path, content: dict[str, Any], control: ControlChannel) -> None:
    """All ranks call it. The manifest is published once every rank's file is on the disk."""
    warnings.filterwarnings("ignore", ALONE)
    writer = _Writer(share, path, content, control.rank)
    dcp.save({}, storage_writer=writer, planner=_Planner(share), process_group=control.group, no_dist=control.size == 1)


class _Planner(dcp.DefaultSavePlanner):
    def __init__(self, share: Share) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.share = share

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for name, run in self.share.items():
            length = torch.Size([torch.Size(run.shape).numel()])
            data = TensorWriteData(run.chunk, TensorProperties(run.elements.dtype), length)
            items.append(WriteItem(MetadataIndex(name, run.chunk.offsets), WriteItemType.SHARD, tensor_data=data))
        self.plan = dcp.SavePlan(items)
        return self.plan


class _Writer(dcp.StorageWriter):
    def __init__(self, share: Share, path: Path, content: dict[str, Any], rank: int) -> None:
        self.share, self.path, self.content, self.rank = share, path, content, rank

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        runs = self.share
        layouts = {name: (tuple(run.elements.shape), run.elements.dtype) for name, run in runs.items()}
        file = self.path / self.content["data"] / folder.data_file(self.rank)
        written = write_tensors(file, layouts, (runs[name].elements for name in in_file_order(layouts)))
        chunks = {
            name: (run.shape, [self.rank, run.start, run.start + len(run.elements), *written.tensors[name]])
            for name, run in runs.items()
        }
        return finished([WriteResult(MetadataIndex(file.name), written.size, (written.header, chunks))])

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        files, tensors = [], {}
        for (result,) in results:
            header, chunks = result.storage_data
            files.append({"size": result.size_in_bytes, "header": header})
            for name, (shape, chunk) in chunks.items():
                stored: Any = metadata.state_dict_metadata[name]
                if name not in tensors:
                    tensors[name] = {"dtype": dtype_text(stored.properties.dtype), "shape": shape, "chunks": []}
                tensors[name]["chunks"].append(chunk)
        folder.publish(self.path, {**self.content, "files": files, "tensors": tensors})

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        return plans

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """The folder is made beforehand."""

    def reset(self, checkpoint_id: Any = None) -> None:
        """A writer serves one checkpoint."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False
