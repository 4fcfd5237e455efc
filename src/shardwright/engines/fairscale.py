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

from shardwright.engines.base import Engine
from shardwright.engines.ddp import Ddp
from shardwright.engines.partitioned import Partitioned
from shardwright.engines.weights import Weight
from shardwright.normalization.place import Staged
from shardwright.planning.plan import ModelPlan


def _deal(engine: Engine) -> tuple[list[Any], set[Weight]]:
    """One `OSS` for each dtype, since it keeps a rank's tensors in one buffer; and what this rank owns."""
    dealers, mine = [], set()
    for dtype in dict.fromkeys(weight.dtype for weight in engine.trained):
        # Largest first, which evens out the shares.
        weights = sorted((w for w in engine.trained if w.dtype == dtype), key=lambda w: -w.shape.numel())
        dealers.append(OSS([weight.param for weight in weights], torch.optim.SGD, engine.here.group, lr=0.0))
        mine |= {weight for weight in weights if dealers[-1]._param_to_rank[weight.param] == engine.here.rank}
    return dealers, mine


@contextmanager
def _then_broadcast(dealers: list[Any]) -> Iterator[None]:
    yield
    for dealer in dealers:
        dealer._broadcast_params()


class ShardedState(Ddp):
    """Stage 1. Gradients are DDP's, whole on every rank."""

    holds_storage = True

    def wrap(self, model: ModelPlan, staged: Staged) -> None:
        super().wrap(model, staged)
        self.dealers, mine = _deal(self)
        self.note_views()
        for weight in set(self.trained) - mine:
            weight.operand, weight.operand_span = None, (0, 0)

    def stepping(self) -> Any:
        return _then_broadcast(self.dealers)


class ShardedGradients(Partitioned):
    """Stage 2."""

    def wrap(self, model: ModelPlan, staged: Staged) -> None:
        self.enlist(model)
        self.dealers, mine = _deal(self)
        self.reducer: Any = None
        if self.dealers:
            self.reducer = ShardedDataParallel(
                nn.ParameterList(weight.param for weight in self.trained),
                self.dealers,
                self.here.group,
                broadcast_buffers=False,
                sync_models_at_startup=False,
                reduce_buffer_size=0,  # its buckets lose gradients that are set to None
                auto_refresh_trainable=False,
            )
            self.reducer.refresh_trainable()
        for weight in self.trained:
            span = (0, weight.shape.numel() * (weight in mine))
            self.own(weight, span, weight.param.detach().view(-1)[: span[1]])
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
        for weight in self.trained:
            if self.options.find_unused or weight.index in arrived:
                self.collect(weight, weight.param.grad)
                weight.param.grad = None

    def stepping(self) -> Any:
        return _then_broadcast(self.dealers)
