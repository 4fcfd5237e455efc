"""The plan: what `prepare` will do, as a value."""

from dataclasses import dataclass, field
from typing import Any

import torch

from shardwright.options import Options
from shardwright.planning.dtypes import Compute
from shardwright.planning.optimizers import Needs
from shardwright.planning.survey import Found, Survey
from shardwright.planning.traits import Traits


@dataclass(eq=False)
class TensorPlan:
    found: Found
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device  # where it is kept
    trains: bool
    needs: Needs | None = None  # of the optimizer that steps it
    block: str = ""  # the key of the block that owns it; the root's is empty
    split: str | None = None  # "rows" or "flat", where each rank keeps a part

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    def span(self, rank: int, ranks: int) -> tuple[int, int]:
        return span_of(self.shape, self.split, rank, ranks)


def span_of(shape: torch.Size, split: str | None, rank: int, ranks: int) -> tuple[int, int]:
    """The run of elements, in row-major order, that one of the ranks keeps."""
    total = shape.numel()
    if split is None or total == 0:
        return 0, total
    units = shape[0] if split == "rows" else total
    length = -(-units // ranks) * (total // units)
    return min(rank * length, total), min((rank + 1) * length, total)


@dataclass(frozen=True)
class Memory:
    """Bytes on one rank's device, without activations."""

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    host: int = 0  # what offload keeps off the device

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer


@dataclass(eq=False)
class ModelPlan:
    survey: Survey
    tensors: list[TensorPlan]
    compute: Compute
    blocks: tuple[str, ...]
    adopted: list[Found]  # hidden weights that join the optimizer
    frozen: list[Found]  # hidden weights that no optimizer holds
    keeps_device_map: bool = False
    warnings: list[str] = field(default_factory=list)


@dataclass(eq=False)
class Plan:
    """What `explain` returns. `str()` is the report and `to_dict()` the same as JSON."""

    options: Options
    traits: Traits
    reason: str  # why this engine
    ranks: int
    device: torch.device
    capacity: int | None
    models: list[ModelPlan]
    memory: Memory
    alternatives: dict[str, Memory | str]  # each engine's memory, or why it cannot run this

    @property
    def shards(self) -> int:
        return self.options.shard_size or self.ranks

    @property
    def fits(self) -> bool:
        return self.capacity is None or self.memory.total <= self.capacity

    def __str__(self) -> str:
        from shardwright.planning.report import report

        return report(self)

    __repr__ = __str__

    def to_dict(self) -> dict[str, Any]:
        from shardwright.planning.report import as_dict

        return as_dict(self)
