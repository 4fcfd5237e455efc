"""ZeRO 3: each rank keeps a run of every weight, and DeepSpeed gathers them module by module."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from shardwright._compat.autograd import in_backward
from shardwright.engines.base import ParamInfo, patched
from shardwright.engines.collective_order import CollectiveOrder
from shardwright.engines.deepspeed import released
from shardwright.engines.deepspeed.start import Zero, config_for, initialize, starting, variables
from shardwright.loading.place import Staged, set_data
from shardwright.paths import display_path
from shardwright.planning.plan import ModelPlan

_OUTSIDE = nn.Module()  # the caller, in DeepSpeed's stack of running modules, of one that the script calls itself
vars(_OUTSIDE)["_external_params"] = {}


class Zero3(Zero):
    def wrap(self, model: ModelPlan, staged: Staged) -> None:
        self.enlist(model)
        config = config_for(self, self.params)
        self.order = CollectiveOrder(self.mesh.control)
        self.hooks: list[Callable[..., None]] = []
        with starting(self) as deepspeed:
            zero = import_module("deepspeed.runtime.zero")
            import_module("deepspeed.runtime.zero.stage3")
            converter = deepspeed.zero.Init(config_dict_or_path=config)
            for info in self.params:
                self.convert(info, staged.pop(info), converter, zero.partition_parameters)
            kind = zero.stage3.DeepSpeedZeroOptimizer_Stage3
            set_up, hook = kind._setup_for_real_optimizer, kind.create_reduce_and_remove_grad_hooks
            with (
                patched(zero.stage3, defragment=_placeholder, register_grad_hook=self.hook_weakly),
                patched(kind, initialize_optimizer_states=lambda _: None, _create_fp32_partitions=_without_masters),
                patched(kind, _setup_for_real_optimizer=lambda own, **_: set_up(own, allocate_grad_partitions=False)),
                patched(kind, create_reduce_and_remove_grad_hooks=lambda own: self.without_gathering(hook, own)),
            ):
                self.started = initialize(deepspeed, self, self.module, self.params, config)
        self.zero = self.started.optimizer
        # DeepSpeed leaves the model on a stack of the process, and itself on each weight, so neither would be freed.
        self.callers: list[nn.Module] = zero.parameter_offload.FWD_MODULE_STACK
        self.callers[:] = [_OUTSIDE]
        for info in self.params:
            if "_z3_optimizer" in vars(info.tensor):
                vars(info.tensor)["_z3_optimizer"] = weakref.proxy(self.zero)
        self.gatherer = self.zero.parameter_offload if self.trained else self.zero
        _hide_hooks_from_compiler(self.gatherer)
        # No hook sees a weight that is read through a list, so it stays gathered.
        for info in self.params:
            param: Any = info.tensor
            if info.aliased or not info.shape:
                self.gatherer.persistent_parameters += [param] * (not param.ds_persist)
                param.ds_persist = param.is_external_param = True
        for info in self.trained:
            self.step_only(info, info.spec, self.local_shard(info))
        self.start(in_order=True)
        self.gather_persistent()
        self.order_gathers()
        self.buckets: list[tuple[Any, torch.Tensor]] = []
        self.free_buckets()
        self.guard(True)
        if self.mesh.shard.size > 1:
            for number, (path, module) in enumerate(model.survey.modules.items()):
                if module._parameters and path:
                    module.register_forward_pre_hook(partial(self.visit, number, path), prepend=True)

    def guard(self, on: bool) -> None:
        released.guard((info.tensor for info in self.params), on)

    def hook_weakly(self, param: torch.Tensor, hook: Callable[..., None]) -> RemovableHandle:
        """The collector cannot see a cycle that passes through autograd, so only this engine holds the hook."""
        self.hooks.append(hook)
        reference = weakref.ref(hook)

        def call(tensor: torch.Tensor) -> None:
            if (alive := reference()) is not None:
                alive(tensor)

        return param.register_post_accumulate_grad_hook(call)

    def without_gathering(self, hook: Callable[[Any], None], zero: Any) -> None:
        """DeepSpeed gathers each weight to hook its gradient, which only older versions of torch need."""
        with ExitStack() as stack:
            for info in self.trained:
                stack.enter_context(patched(info.tensor, all_gather=lambda: None, partition=lambda: None))
            hook(zero)

    def convert(self, info: ParamInfo, part: Any, converter: Any, partitioning: Any) -> None:
        """What `zero.Init` does to a parameter, but from this rank's part instead of the whole."""
        param: Any = info.tensor
        set_data(param, torch.empty((), dtype=info.dtype, device=self.mesh.device).expand(info.shape))
        param.grad = None
        if info.trains:  # now, since autograd notes the shape that the gradient must have
            self.gradient_state.attach(info, param)
        converter._convert_to_deepspeed_param(param)
        part.ds_numel, part.status, part.final_location = len(part), partitioning.PartitionedParamStatus.AVAILABLE, None
        param.ds_tensor, param.ds_numel_aligned = part, len(part) * self.mesh.shard.size
        partitioning.free_param(param)

    @torch.compiler.disable
    def visit(self, number: int, path: str, *_: Any) -> None:
        if torch.is_grad_enabled() and not in_backward():
            self.order.visit(number, lambda: f"the forward of {display_path(path)}")

    def call(self, name: str, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if torch.is_inference_mode_enabled():  # DeepSpeed keeps some gathered weights, which must serve training too
            with torch.inference_mode(False), torch.no_grad():
                return self.call(name, method, args, kwargs)
        self.order.restart()
        self.guard(False)
        self.started._forward_prologue((), {})
        depth = len(self.callers)
        self.callers.append(self.module)
        try:
            with variables(LOCAL_RANK=str(self.mesh.device.index or 0)):  # it takes that for the device's index
                if name in ("_call_impl", "generate"):
                    output = method(*args, **kwargs)
                else:
                    output = self.call_as_forward(method, args, kwargs)
        finally:
            del self.callers[depth:]
            self.started._forward_epilogue()
            self.guard(not torch.is_grad_enabled())
        if self.mesh.shard.size > 1 and name != "generate" and torch.is_grad_enabled():
            self.order.visit(-1, lambda: "the end of the forward pass")
        return output

    def call_as_forward(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs a method under the root's hooks, which gather the weights that it reads for its backward too."""
        attributes = vars(self.module)
        forward = attributes["forward"]

        def once(*args: Any, **kwargs: Any) -> Any:
            attributes["forward"] = forward
            return method(*args, **kwargs)

        attributes["forward"] = once
        try:
            return nn.Module._call_impl(self.module, *args, **kwargs)
        finally:
            attributes["forward"] = forward

    @property
    def gradient_parts(self) -> dict[int, torch.Tensor]:
        return self.zero._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition

    def free_buckets(self) -> None:
        """Between backward passes, a device's memory is better left to the allocator."""
        for bucket in self.zero.ipg_buckets.values() if self.trained and self.mesh.device.type != "cpu" else ():
            if bucket.buffer is not None:
                self.buckets.append((bucket, bucket.buffer.to("meta")))
                bucket.buffer = None

    def allocate(self) -> None:
        while self.buckets:
            bucket, like = self.buckets.pop()
            bucket.buffer = torch.empty_like(like, device=self.mesh.device)
        for info in () if self.gradient_parts else self.trained:  # not before they are needed
            param: Any = info.tensor
            dtype = self.zero._grad_accumulation_dtype(param)
            self.gradient_parts[param.ds_id] = torch.zeros_like(param.ds_tensor, dtype=dtype, requires_grad=False)

    def begin_backward(self, sync: bool) -> None:
        super().begin_backward(sync)
        self.allocate()
        self.started.set_gradient_accumulation_boundary(False)  # there it would prepare for a step of its own
        # It adds to the gradients that are listed here, and overwrites the others.
        self.zero._offload_boundary_param_ids = {info.tensor.ds_id for info in self.reduced}  # type: ignore[attr-defined]
        self.zero.backward_prologue()

    def reduce(self, arrived: set[int]) -> None:
        self.zero.overlapping_partition_gradients_reduce_epilogue()
        self.free_buckets()
        parts = self.gradient_parts
        for info in (self.params[index] for index in arrived):
            self.reduced.add(info)
            if (optim_shard := info.optim_shard) is not None:
                gradient = parts[info.tensor.ds_id][: optim_shard.numel()].view(optim_shard.shape)  # type: ignore[attr-defined]
                optim_shard.grad_dtype = None  # with weights of several dtypes, gradients are summed in fp32
                optim_shard.grad = gradient

    def count_sent(self, arrived: set[int]) -> int:
        return 1 + len(arrived)  # it gathers before any gradient comes

    def abandon_backward(self, arrived: set[int]) -> None:
        super().abandon_backward(arrived)
        self.abandon_forward()

    def abandon_forward(self) -> None:
        """Releases what the interrupted hooks had gathered, and forgets the order that they were recording."""
        self.guard(False)
        coordinator = self.gatherer.get_param_coordinator()
        coordinator.release_backward_leftovers()
        if not coordinator.is_invalid_trace():
            coordinator._invalidate_trace()
        for module in self.contents.modules.values():
            vars(module).update(ds_grads_remaining=0, applied_pre_backward_ref_cnt=0)
        with self.editing():
            pass

    def local_shard(self, info: ParamInfo) -> torch.Tensor:
        return info.tensor.ds_tensor.detach()[: info.spec.numel()]  # type: ignore[attr-defined]

    @contextmanager
    def stepping(self) -> Iterator[None]:
        self.guard(False)
        self.gatherer.partition_all_parameters()
        self.wait_for_uploads()
        yield
        self.gather_persistent()
        self.order_gathers()
        self.guard(True)

    editing = stepping

    def order_gathers(self) -> None:
        """DeepSpeed gathers on a stream that never waits for the one on which the shards were just written."""
        if self.mesh.device.type != "cpu":
            stream = self.gatherer._DeepSpeedZeRoOffload__allgather_stream
            stream.wait_stream(torch.accelerator.current_stream(self.mesh.device))

    def gather_persistent(self) -> None:
        if persistent := self.gatherer.persistent_parameters:
            for dtype in dict.fromkeys(param.dtype for param in persistent):
                alike = [param for param in persistent if param.dtype == dtype]
                alike[0].all_gather(alike)


def _hide_hooks_from_compiler(gatherer: Any) -> None:
    """DeepSpeed does that for its hooks before a submodule's forward, but not for those after it."""
    for handle in (gatherer.fwd_pre_hook, *gatherer.forward_hooks, *gatherer.backward_hooks):
        table = handle.hooks_dict_ref()
        table[handle.id] = torch.compiler.disable(table[handle.id])


def _placeholder(parts: list[torch.Tensor]) -> torch.Tensor:
    """DeepSpeed would join the parts, by way of the host, for a step of its own that it never takes."""
    return parts[0].new_empty(()).expand(sum(part.numel() for part in parts))


def _without_masters(zero: Any, **_: Any) -> None:
    """The weights are their own masters."""
    zero.fp32_partitioned_groups_flat = [flat.detach() for flat in zero.fp16_partitioned_groups_flat]
