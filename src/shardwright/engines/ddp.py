"""DistributedDataParallel. Its reducer is armed by the first gradient instead of by its own forward."""

import copy
import inspect
import operator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardwright.engines.base import Engine, patched
from shardwright.engines.weights import Weight, weight_of
from shardwright.engines.whole import average
from shardwright.normalization.place import Staged
from shardwright.planning.plan import ModelPlan

_BUCKETS = [1 << 20, 25 << 20]  # bytes: torch's own sizes for the first bucket and for the others


class Ddp(Engine):
    def wrap(self, model: ModelPlan, staged: Staged) -> None:
        self.enlist(model)
        self.unreduced = False
        self.reducer: Any = None
        if self.trained:  # DDP refuses a frozen model, which has nothing to reduce
            self.replicate()

    def replicate(self) -> None:
        device, mine = self.here.device, {id(weight.param) for weight in self.weights}
        others = [key for key, param in self.module.named_parameters(remove_duplicate=False) if id(param) not in mine]
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel.__init__).parameters
        settings: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        assign = dist._compute_bucket_assignment_by_size
        order: list[Weight | None] = []

        def fixed_buckets(params: list[torch.Tensor], _limits: Any, *rest: Any) -> Any:
            """DDP starts with one bucket and rebuilds after a step. Fixed ones sum in the same order after a resume."""
            order[:] = map(weight_of, params)
            return assign(params, _BUCKETS, *rest)

        with patched(dist, _compute_bucket_assignment_by_size=fixed_buckets):
            if others:
                vars(self.module)["_ddp_params_and_buffers_to_ignore"] = others
            wrapper = Replica(
                self.module,
                device_ids=None if device.type == "cpu" else [device.index],
                process_group=self.here.group,
                init_sync=False,  # the weights were compared, and sent only if they differed
                gradient_as_bucket_view=True,
                **settings,
            )
        self.reducer, self.prepared = wrapper.reducer, wrapper
        self.places = {weight.index: place for place, weight in enumerate(order) if weight}
        if self.options.comm_hook:
            _compress(wrapper, self.options.comm_hook)
        vars(wrapper)["_built"] = True
        self.watch.start()

    def begin_backward(self, sync: bool) -> None:
        if sync and self.reducer:
            self.reducer.prepare_for_backward([])
        self.unreduced = not sync

    def end_backward(self, sync: bool, arrived: set[int]) -> None:
        if sync and self.reducer:
            for index in self.places.keys() - arrived:
                self.reducer._autograd_hook(self.places[index])

    def abandon_backward(self) -> None:
        self.reducer._reset_state()

    def finish_gradients(self, weights: list[Weight]) -> None:
        watch = self.watch
        if self.unreduced:
            weights, self.unreduced = self.trained, False
            for weight in weights:
                if weight.param.grad is None:
                    weight.param.grad = torch.zeros_like(weight.param)
        elif any(weight.index in watch.filled for weight in weights):
            return
        # Either reducing was put off, or the user has assigned the gradients.
        average([weight.param.grad for weight in weights if weight.param.grad is not None], self.here)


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
    """Gives the module's attributes, methods and keys, as a model under any other engine does."""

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

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]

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

    def named_parameters(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.named_parameters(*args, **kwargs)

    def named_buffers(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.named_buffers(*args, **kwargs)
