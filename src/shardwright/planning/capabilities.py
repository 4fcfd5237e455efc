"""What an engine can do, as data. Nothing outside `engines` asks which engine is running."""

from dataclasses import dataclass
from functools import cached_property

import torch

from shardwright.distributed.sharding import DimShard, Replicated, ShardSpec


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    engine: str
    stage: int | None = None
    package: str | None = None  # the extra that it needs
    supported_options: frozenset[str] = frozenset()  # of those that only some engines have

    param_sharding: type[ShardSpec] = Replicated
    optim_sharding: type[ShardSpec] = Replicated  # of optimizer state, and so of what a rank's optimizer steps
    shards_gradients: bool = False
    gathers_by_block: bool = False  # and replaces the parameters, so that only some can be sharded

    one_process: bool = False
    sparse_gradients: bool = False
    gradient_dtypes: frozenset[torch.dtype] | None = None  # if it cannot reduce all
    follows_changes: bool = True  # modules may be added and removed after `prepare`
    repeats_backward: bool = True  # a second backward pass may run through one graph

    @cached_property
    def shards_params(self) -> bool:
        return self.param_sharding.is_sharded

    @cached_property
    def shards_optimizer(self) -> bool:
        return self.optim_sharding.is_sharded

    @property
    def uses_dtensors(self) -> bool:
        """Whether a sharded parameter is a DTensor, which has the full shape and gathers as an operator needs."""
        return self.param_sharding is DimShard

    @property
    def steps_model_params(self) -> bool:
        """Whether the optimizer steps the model's own parameters, and not other tensors that view their memory."""
        return self.uses_dtensors or not self.shards_optimizer

    @property
    def label(self) -> str:
        return self.engine if self.stage is None else f"{self.engine} stage {self.stage}"

    @property
    def spelled(self) -> str:
        """The options that choose it, as a user types them."""
        return f"engine={self.engine!r}" + ("" if self.stage is None else f" with zero_stage={self.stage}")
