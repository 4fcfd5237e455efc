"""Data parallelism on DistributedDataParallel's reducer, which this engine tells of each gradient.

A *position* is a parameter's index in the reducer. A *late* gradient is a parameter's second in one backward pass, as
reentrant checkpointing gives. The reducer takes neither those nor sparse ones, so they are averaged after the pass.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardwright._compat.ddp import Reducer
from shardwright.engines.base import Engine, ParamInfo
from shardwright.engines.bucket_views import BucketViews
from shardwright.engines.full_tensors import average
from shardwright.engines.replica import Replica
from shardwright.engines.sparse import no_rows, sparse_mean
from shardwright.loading.place import Staged
from shardwright.planning.plan import ModelPlan
from shardwright.planning.survey import PREPARED


class Ddp(Engine):
    """Every rank has the full parameters, and gets the mean of all ranks' gradients in `.grad`."""

    defers_reduction = True

    def wrap(self, model: ModelPlan, staged: Staged) -> None:
        self.enlist(model)
        self.positions: dict[int, int] = {}  # by the parameter's index
        self.unmarked: dict[int, int] = {}  # the positions that the reducer is waiting for in this pass
        self.buckets: list[set[int]] = []  # of indexes
        self.bucket_views: list[BucketViews] = []
        self.late: dict[ParamInfo, torch.Tensor] = {}
        self.sync = False
        # Parameters outside a model wait for the end of the pass, since that model's ranks may be at different blocks.
        self.waits = False
        # An ordered set. The reducer would hand sparse gradients to the backend as they are, which NCCL refuses.
        self.sparse = dict.fromkeys(info for info in self.trained if info.has_sparse_gradient)
        if self.trained:  # DDP refuses a frozen model, which has nothing to reduce
            self.replicate()

    def replicate(self) -> None:
        device = self.mesh.device
        infos = [info for info in self.trained[::-1] if info not in self.sparse]  # about as their gradients come
        params = [info.tensor for info in infos] or [nn.Parameter(torch.zeros(1, device=device))]  # DDP needs one
        self.prepared = wrapper = Replica(params, device, self.mesh.loss.group)
        self.reducer = Reducer(wrapper)
        if self.options.comm_hook:
            _compress(wrapper, self.options.comm_hook)
        if infos:
            self.positions = {info.index: position for position, info in enumerate(infos)}
            self.buckets = [{infos[position].index for position in bucket} for bucket in self.reducer.buckets]
            self.bucket_views = [BucketViews([self.params[index] for index in bucket]) for bucket in self.buckets]
        for info in infos:
            self.gradient_state.attach(info, info.tensor).register_hook(self.ready_hook(info.index))
        for info in self.sparse:
            self.gradient_state.attach(info, info.tensor)
        wrapper.stand_for(self.module)

    def ready_hook(self, index: int) -> Callable[..., None]:
        """Returns the hook that tells the reducer of a parameter's gradient. It does not keep the engine alive."""
        reference = weakref.ref(self)

        def mark_ready(*_: object) -> None:
            engine = reference()
            if engine is not None and not engine.waits and (position := engine.unmarked.pop(index, None)) is not None:
                engine.reducer.mark_ready(position)

        return mark_ready

    def begin_backward(self, sync: bool) -> None:
        self.sync = sync and bool(self.positions or self.sparse)
        if sync and self.positions:
            self.waits = self.options.find_unused and PREPARED not in vars(self.module)
            for views in self.bucket_views:
                views.before_reduction()
            self.reducer.begin()
            self.unmarked = dict(self.positions)

    def takes_sparse(self, info: ParamInfo) -> bool:
        return info in self.sparse

    def on_gradient(self, info: ParamInfo, gradient: torch.Tensor | None, repeated: bool) -> torch.Tensor | None:
        if not (repeated and self.sync) or gradient is None or info in self.sparse:
            return gradient
        self.late[info] = self.late[info].add_(gradient) if info in self.late else gradient.detach().clone()
        return None

    def end_backward(self, sync: bool, arrived: set[int]) -> None:
        unmarked, self.unmarked = self.unmarked, {}
        for position in unmarked.values():
            self.reducer.mark_ready(position)

    def after_backward(self) -> None:
        for views in self.bucket_views if self.sync else ():
            views.after_reduction()
        late, self.late = self.late, {}
        infos = sorted(late, key=lambda info: info.index)
        average([late[info] for info in infos], self.mesh)
        for info in infos:
            assert info.tensor.grad is not None
            info.tensor.grad.add_(late[info])
        if self.sync and self.sparse:
            self.average_directly(list(self.sparse))

    def count_sent(self, arrived: set[int]) -> int:
        return sum(bucket <= arrived for bucket in self.buckets) if self.sync and not self.waits else 0

    def abandon_backward(self, arrived: set[int]) -> None:
        if self.count_sent(arrived):  # a bucket on its way would overwrite the next gradients
            # The barrier runs on gloo wherever the group has it, so it waits for no NCCL collective.
            dist.barrier(self.mesh.loss.group)
            if self.mesh.device.type != "cpu":
                torch.accelerator.synchronize(self.mesh.device)
        self.unmarked, self.late = {}, {}

    def reduce_deferred(self) -> None:
        self.average_directly(self.trained)

    def average_directly(self, infos: list[ParamInfo]) -> None:
        """Averages gradients without the reducer. One that this rank lacks counts as zeros."""
        for info in infos:
            param = info.tensor
            if param.grad is None:
                param.grad = no_rows(param) if info in self.sparse else torch.zeros_like(param)
        self.reduce_assigned(infos, after_backward=False)

    def reduce_assigned(self, infos: list[ParamInfo], after_backward: bool) -> None:
        if after_backward:
            return
        dense = []
        for info in infos:
            if (gradient := info.tensor.grad) is None:
                continue
            if gradient.is_sparse or info in self.sparse:
                info.tensor.grad = sparse_mean(gradient, self.mesh)
            else:
                dense.append(gradient)
        average(dense, self.mesh)


def _compress(wrapper: DistributedDataParallel, how: str) -> None:
    """Registers the hook that `comm_hook=` names."""
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

    state: Any = wrapper.process_group
    if how == "powersgd":
        state = powerSGD_hook.PowerSGDState(state, start_powerSGD_iter=10)
    hooks = {"fp16": default_hooks.fp16_compress_hook, "bf16": default_hooks.bf16_compress_hook}
    chosen: Any = hooks.get(how, powerSGD_hook.powerSGD_hook)

    # Under a name of its own, since DDP allows the bf16 hook on NCCL alone.
    def compress(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        return chosen(state, bucket)

    wrapper.register_comm_hook(state, compress)
