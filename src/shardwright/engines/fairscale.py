"""fairscale: `OSS` deals out whole tensors to ranks, and `ShardedDataParallel` reduces each gradient to its owner.

Its private names that we use are here. `OSS` wraps a stand-in, since the user's own optimizer takes the step.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from fairscale.nn.data_parallel import ShardedDataParallel
from fairscale.optim import OSS
from torch import nn

from shardwright.distributed.sharding import Owned
from shardwright.engines.base import Engine, ParamInfo
from shardwright.engines.ddp import Ddp
from shardwright.engines.partitioned import Partitioned
from shardwright.loading.place import Staged
from shardwright.planning.plan import ModelPlan


def _partition(engine: Engine) -> tuple[list[Any], dict[ParamInfo, Owned]]:
    """Returns one `OSS` for each dtype, since it keeps a rank's tensors in one buffer, and each parameter's owner."""
    mesh, sharders, specs = engine.mesh, [], {}
    for dtype in dict.fromkeys(info.dtype for info in engine.trained):
        # Largest first, which evens out the shares.
        infos = sorted((info for info in engine.trained if info.dtype == dtype), key=lambda info: -info.shape.numel())
        sharders.append(OSS([info.tensor for info in infos], torch.optim.SGD, mesh.shard.group, lr=0.0))
        for info in infos:
            owner = sharders[-1]._param_to_rank[info.tensor]
            specs[info] = Owned(shape=info.shape, shards=mesh.shard, replicas=mesh.replicate, owner=owner)
    return sharders, specs


@contextmanager
def _then_broadcast(sharders: list[Any]) -> Iterator[None]:
    yield
    for sharder in sharders:
        sharder._broadcast_params()


class ShardedState(Ddp):
    """Stage 1. Gradients are DDP's, whole on every rank."""

    holds_storage = True

    def wrap(self, model: ModelPlan, staged: Staged) -> None:
        super().wrap(model, staged)
        self.sharders, specs = _partition(self)
        self.note_views()
        for info, spec in specs.items():
            info.optim_spec = spec
            if spec.owner != spec.shards.rank:
                info.optim_shard = None

    def stepping(self) -> Any:
        return _then_broadcast(self.sharders)


class ShardedGradients(Partitioned):
    """Stage 2."""

    def wrap(self, model: ModelPlan, staged: Staged) -> None:
        self.enlist(model)
        self.sharders, specs = _partition(self)
        self.reducer: Any = None
        if self.sharders:
            self.reducer = ShardedDataParallel(
                nn.ParameterList(info.tensor for info in self.trained),
                self.sharders,
                self.mesh.shard.group,
                broadcast_buffers=False,
                sync_models_at_startup=False,
                reduce_buffer_size=0,  # its buckets lose gradients that are set to None
                auto_refresh_trainable=False,
            )
            self.reducer.refresh_trainable()
        for info, spec in specs.items():
            self.step_only(info, spec, spec.select(info.tensor.detach()))
        self.note_views()
        self.start(in_order=not self.options.find_unused)

    def begin_backward(self, sync: bool) -> None:
        super().begin_backward(sync)
        self.reducer._clear_counters()
        self.reducer._should_accumulate_grads = self.options.find_unused

    def reduce(self, arrived: set[int]) -> None:
        reducer = self.reducer
        if self.options.find_unused:  # ranks may get gradients in different orders, so all are reduced now
            self.fill_missing(self.trained)
            reducer._should_accumulate_grads = False
            for reduce in reducer._manual_reduce:
                reduce()
        reducer._consume_work_handles()
        for info in self.trained:
            if self.options.find_unused or info.index in arrived:
                self.collect(info, info.tensor.grad)
                info.tensor.grad = None

    def stepping(self) -> Any:
        return _then_broadcast(self.sharders)
