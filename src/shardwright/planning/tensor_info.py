"""The one record of a parameter or buffer. The survey makes it, the planner fills it in, and an engine keeps it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Generic, Literal, TypeVar

import torch
from torch import nn

from shardwright.distributed.sharding import Replicated, ShardSpec, Split
from shardwright.paths import fqn_of
from shardwright.planning.formats import TensorFormat, format_of
from shardwright.planning.four_bit import Packing
from shardwright.planning.optimizers import OptimizerRequirements

EngineT = TypeVar("EngineT")  # engines lie above this package; they call the record `ParamInfo`


@dataclass(eq=False, kw_only=True)
class TensorInfo(Generic[EngineT]):
    """One tensor, however many ways lead to it."""

    # What the survey finds.
    tensor: torch.Tensor  # what the model and an optimizer's groups hold; FSDP replaces it with a DTensor
    kind: Literal["parameter", "buffer", "tensor"]
    hidden: bool  # `model.to()` would miss it
    paths: list[str] = field(default_factory=list)
    owners: list[tuple[nn.Module, str]] = field(default_factory=list)  # where it is registered, and by which name
    fqns: list[str] = field(default_factory=list)  # its keys in a state dict: several if tied, none if not persistent
    aliased: bool = False  # something other than its owners points at it, such as a list

    # What the planner decides, with `dtype`, `device` and `spec` below.
    trains: bool = False
    requirements: OptimizerRequirements | None = None  # of the optimizer that steps it
    block: str = ""  # the FQN of the block that gathers it; the root's is empty
    split: Split | None = None  # under tensor parallelism
    packing: Packing | None = None  # of a sharded 4-bit weight; `spec`, and once placed `shape`, are of its bytes

    # What an engine adds to a parameter.
    engine: EngineT = field(init=False, repr=False)
    index: int = field(init=False, repr=False)  # among the engine's parameters
    grad_spec: ShardSpec = field(init=False, repr=False)  # of the reduced gradient
    optim_spec: ShardSpec = field(init=False, repr=False)  # of the optimizer's state
    is_rewritten: bool = False  # a 4-bit weight has other values than at `prepare`, so checkpoints must hold it
    optim_shard: torch.Tensor | None = field(init=False, repr=False)  # what this rank's optimizer steps, if anything

    @property
    def path(self) -> str:
        return self.paths[0]

    @cached_property
    def fqn(self) -> str:
        """The fully qualified name: the first path, spelled as in a state dict."""
        return fqn_of(self.path)

    @cached_property
    def format(self) -> TensorFormat:
        return format_of(self.tensor)

    @cached_property
    def four_bit(self) -> Packing | None:
        """What a 4-bit weight is made of, whether it is sharded or not."""
        return Packing.of(self.tensor) if self.format.packable else None

    # Until the planner sets these, they are the tensor's own.

    @cached_property
    def shape(self) -> torch.Size:
        """That of the full tensor."""
        return self.tensor.shape

    @cached_property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

    @cached_property
    def device(self) -> torch.device:
        """Where it is kept, which under offload is the host."""
        return self.tensor.device

    @cached_property
    def spec(self) -> ShardSpec:
        return Replicated.unshared(self.shape)

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    @property
    def has_sparse_gradient(self) -> bool:
        return any(isinstance(owner, (nn.Embedding, nn.EmbeddingBag)) and owner.sparse for owner, _ in self.owners)
