"""DistributedDataParallel's reducer, told of each gradient by us instead of by its own forward and hooks.

Its private names that we use are here.
"""

import copy
import inspect
import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardwright.engines.base import Engine, ParamInfo
from shardwright.engines.full_tensors import average
from shardwright.engines.sparse import no_rows, sparse_mean
from shardwright.loading.place import Staged
from shardwright.planning.plan import ModelPlan


class Ddp(Engine):
    defers_reduction = True

    def wrap(self, model: ModelPlan, staged: Staged) -> None:
        self.enlist(model)
        self.reducer: Any = None
        self.unmarked: dict[int, int] = {}  # in a pass that reduces: a weight's index → its place in the reducer
        self.late: dict[ParamInfo, torch.Tensor] = {}  # gradients that came after the weight's first had been sent
        self.sync = False
        # The reducer would hand sparse gradients to the backend as they are, which NCCL refuses.
        self.sparse = [info for info in self.trained if info.has_sparse_gradient]
        if self.trained:  # DDP refuses a frozen model, which has nothing to reduce
            self.replicate()

    def replicate(self) -> None:
        device = self.mesh.device
        infos = [w for w in self.trained[::-1] if w not in self.sparse]  # about the order in which gradients come
        params = [info.tensor for info in infos] or [nn.Parameter(torch.zeros(1, device=device))]  # it needs one
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel.__init__).parameters
        settings: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        wrapper = Replica(
            nn.ParameterList(params),
            device_ids=None if device.type == "cpu" else [device.index],
            process_group=self.mesh.loss.group,
            init_sync=False,  # the weights were compared, and sent only if they differed
            gradient_as_bucket_view=True,
            **settings,
        )
        self.reducer, self.prepared = wrapper.reducer, wrapper
        # DDP records the order of gradients until it has rebuilt its buckets from it, which it does in its forward.
        # Buckets that are built now, from a fixed order, also sum in the same order after a resume.
        self.reducer._push_all_rebuilt_params()
        self.reducer._rebuild_buckets()
        self.reducer._remove_autograd_hooks()
        if self.options.comm_hook:
            _compress(wrapper, self.options.comm_hook)

        self.places = {info.index: place for place, info in enumerate(infos)}
        limits = [dist._DEFAULT_FIRST_BUCKET_BYTES, wrapper.bucket_bytes_cap]
        buckets, _ = dist._compute_bucket_assignment_by_size(params, limits)
        self.buckets = [{infos[place].index for place in bucket} for bucket in buckets if infos]
        for info in infos:
            self.gradient_state.attach(info, info.tensor).register_hook(self.marker(info.index))
        for info in self.sparse:
            self.gradient_state.attach(info, info.tensor)
        wrapper.stand_for(self.module)

    def marker(self, index: int) -> Callable[..., None]:
        reference = weakref.ref(self)

        def mark_ready(*_: object) -> None:
            if (engine := reference()) is not None and (place := engine.unmarked.pop(index, None)) is not None:
                engine.reducer._autograd_hook(place)

        return mark_ready

    def begin_backward(self, sync: bool) -> None:
        self.sync = sync and self.reducer is not None
        if self.sync and self.places:
            self.reducer.prepare_for_backward([])
            self.unmarked = dict(self.places)

    def takes_sparse(self, info: ParamInfo) -> bool:
        return info in self.sparse

    def on_gradient(self, info: ParamInfo, gradient: torch.Tensor | None, repeated: bool) -> torch.Tensor | None:
        if not (repeated and self.sync) or gradient is None or info in self.sparse:
            return gradient
        self.late[info] = self.late[info].add_(gradient) if info in self.late else gradient.detach().clone()
        return None

    def end_backward(self, sync: bool, arrived: set[int]) -> None:
        unmarked, self.unmarked = self.unmarked, {}
        for place in unmarked.values():
            self.reducer._autograd_hook(place)

    def after_backward(self) -> None:
        late, self.late = self.late, {}
        infos = sorted(late, key=lambda info: info.index)
        average([late[info] for info in infos], self.mesh)
        for info in infos:
            assert info.tensor.grad is not None
            info.tensor.grad.add_(late[info])
        if self.sync and self.sparse:
            self.reduce_whole(self.sparse)

    def count_sent(self, arrived: set[int]) -> int:
        return sum(bucket <= arrived for bucket in self.buckets) if self.sync else 0

    def abandon_backward(self, arrived: set[int]) -> None:
        if self.count_sent(arrived):  # a bucket on its way would overwrite the next gradients
            dist.barrier(
                self.mesh.loss.group
            )  # runs on gloo wherever the group has it, so it waits for no NCCL collective
            if self.mesh.device.type != "cpu":
                torch.accelerator.synchronize(self.mesh.device)
        self.unmarked, self.late = {}, {}

    def reduce_deferred(self) -> None:
        self.reduce_whole(self.trained)

    def reduce_whole(self, infos: list[ParamInfo]) -> None:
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


class Replica(DistributedDataParallel):
    """Gives the module's attributes, methods, children and keys, as a model under any other engine does."""

    def stand_for(self, module: nn.Module) -> None:
        """Shares the module's tables, so that `module.` is in no name and what is registered here lands there."""
        tables = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
        vars(self).update({name: vars(module)[name] for name in tables}, module=module, _built=True)
        del vars(self)["training"]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if "_built" not in vars(self):
                raise
            return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_built" in vars(self) and name not in vars(self) and name != "module":
            setattr(self.module, name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.module, name)

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.module[key] = value

    def __delitem__(self, key: Any) -> None:
        del self.module[key]

    def __iter__(self) -> Any:
        return iter(self.module)

    def __len__(self) -> int:
        return len(self.module)

    def __bool__(self) -> bool:
        return True

    def __deepcopy__(self, memo: Any) -> nn.Module:
        return copy.deepcopy(self.module, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ([self.module], 0)  # the module alone, without a process group

    def no_sync(self) -> Any:
        return self.module.no_sync()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.module.zero_grad(set_to_none)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        if not hasattr(self.module, "module") and all(key.startswith("module.") for key in state_dict):
            state_dict = {key.removeprefix("module."): value for key, value in state_dict.items()}
        return self.module.load_state_dict(state_dict, strict, assign)

    def train(self, mode: bool = True) -> "Replica":
        self.module.train(mode)
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> "Replica":
        self.module.apply(fn)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> "Replica":
        self.module._apply(*args, **kwargs)
        return self

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.named_modules(*args, **kwargs)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.named_parameters(*args, **kwargs)

    def named_buffers(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.named_buffers(*args, **kwargs)
