"""The gathering and the reduction of DeepSpeed's ZeRO 3, without its step, master weights or optimizer state.

- A parameter's *shard* is this rank's run of its flattened elements, padded to one length on all ranks.
- A *gathered* parameter has its full value. A *released* one is an empty tensor.
- A *persistent* parameter is never released by a module's hooks.
"""

import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from importlib import import_module
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.hooks import RemovableHandle

from shardwright._compat.deepspeed import (
    Config,
    do_nothing,
    import_for_checks,
    initialize,
    require_names,
)
from shardwright._compat.module_calls import CALL
from shardwright._compat.patching import patched
from shardwright._compat.probes import require_attributes

_PACKAGE = "deepspeed.runtime.zero"
_GRADIENT_SHARDS = "_DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition"
_GATHER_STREAM = "_DeepSpeedZeRoOffload__allgather_stream"
COMPARES_KINDS = "_has_compatible_shallow_copy_type"  # the operator with which `Module.to` looks at a parameter

_SCRIPT = nn.Module()  # the caller, in DeepSpeed's stack of running modules, of one that the script calls itself
vars(_SCRIPT)["_external_params"] = {}


class Converter:
    """Does to a parameter what `deepspeed.zero.Init` does, but from a shard, so that no rank needs the full tensor.

    Build it inside `starting`.
    """

    def __init__(self, config: Config) -> None:
        self._partitioning = import_module(f"{_PACKAGE}.partition_parameters")
        self._init = self._partitioning.Init(config_dict_or_path=config)

    def convert(self, param: Any, shard: Any) -> None:
        """Gives a parameter of the full shape its shard, and releases it."""
        self._init._convert_to_deepspeed_param(param)
        shard.ds_numel, shard.final_location = len(shard), None
        shard.status = self._partitioning.PartitionedParamStatus.AVAILABLE
        param.ds_tensor, param.ds_numel_aligned = shard, len(shard) * dist.get_world_size()
        self._partitioning.free_param(param)

    def watch_releases(self, before: Callable[[torch.Tensor], None], after: Callable[[torch.Tensor], None]) -> None:
        """Has these bound methods called around the release of each parameter. It does not keep their object alive."""
        release, callbacks = self._init._partition_param, (weakref.WeakMethod(before), weakref.WeakMethod(after))

        def watched(param: torch.Tensor, *args: Any, **kwargs: Any) -> None:
            first, last = (callback() or do_nothing for callback in callbacks)
            first(param)
            release(param, *args, **kwargs)
            last(param)

        self._init._partition_param = watched


class NotesGathering(nn.Parameter):
    """A base class for a parameter that must know when DeepSpeed has given it its full value."""

    @property
    def ds_status(self) -> Any:
        return vars(self)["ds_status"]

    @ds_status.setter
    def ds_status(self, status: Any) -> None:
        vars(self)["ds_status"] = status
        if status.name == "AVAILABLE":
            self.on_gathered()

    def on_gathered(self) -> None:
        raise NotImplementedError


def full_shape(param: Any) -> torch.Size:
    return param.ds_shape


def shard_of(param: Any) -> torch.Tensor:
    return param.ds_tensor.detach()


def is_released(param: Any) -> bool:
    return not param.numel() and param.ds_numel > 0


class _WeakHooks:
    """Holds DeepSpeed's gradient hooks, which refer to the model, so that the parameters need not.

    The garbage collector cannot see a cycle that passes through autograd, so the model would never be freed.
    """

    def __init__(self) -> None:
        self._hooks: list[Callable[[torch.Tensor], None]] = []

    def register(self, param: torch.Tensor, hook: Callable[[torch.Tensor], None]) -> RemovableHandle:
        self._hooks.append(hook)
        reference = weakref.ref(hook)

        def call(tensor: torch.Tensor) -> None:
            if (alive := reference()) is not None:
                alive(tensor)

        return param.register_post_accumulate_grad_hook(call)


class Gatherer:
    """Hooks a model of converted parameters, so that each module gathers its own and gradients are reduce-scattered.

    Build it inside `starting`.
    """

    def __init__(self, module: nn.Module, trained: list[torch.Tensor], config: Config, device: torch.device) -> None:
        self._params = list(module.parameters())
        self._module, self._device, self._hooks = module, device, _WeakHooks()
        self._trained: list[Any] = trained
        self._engine = _initialize(module, trained, config, self._hooks)
        self._zero = self._engine.optimizer
        self._offload = self._zero.parameter_offload if trained else self._zero  # its class for gathering
        self._freed_buckets: list[tuple[Any, torch.Tensor]] = []
        self._callers: list[nn.Module] = import_module(f"{_PACKAGE}.parameter_offload").FWD_MODULE_STACK
        self.group: dist.ProcessGroup = self._engine.seq_data_parallel_group
        self._engine.set_gradient_accumulation_boundary(False)  # there it would prepare for a step of its own
        self._depth = 1  # of `_callers`, as the backward pass began
        self._hide_hooks_from_compiler()
        self._drop_references_to_model()
        self._free_buckets()

    def _hide_hooks_from_compiler(self) -> None:
        """DeepSpeed does that for its hooks before a submodule's forward, but not for those after it."""
        offload = self._offload
        for handle in (offload.fwd_pre_hook, *offload.forward_hooks, *offload.backward_hooks):
            table = handle.hooks_dict_ref()
            if "_torchdynamo_disable" not in vars(table[handle.id]):  # only saves time
                table[handle.id] = torch.compiler.disable(table[handle.id])

    def _drop_references_to_model(self) -> None:
        """DeepSpeed leaves the model on a stack of the process and on its parameters, so it would never be freed."""
        self._callers[:] = [_SCRIPT]
        for param in self._params:
            attributes = vars(param)
            for name in attributes.keys() & {"_z3_optimizer", "ds_z3_leaf_module"}:
                attributes[name] = weakref.proxy(attributes[name])

    def __del__(self) -> None:
        """Each parameter has closures that refer to it. They would keep its shard until one more collection."""
        for param in self._params:
            attributes = vars(param)
            for name in [name for name, value in attributes.items() if _is_deepspeeds_function(value)]:
                del attributes[name]

    # Parameters

    def make_persistent(self, param: Any) -> None:
        if not param.ds_persist:
            self._offload.persistent_parameters.append(param)
        param.ds_persist = param.is_external_param = True

    def gather_persistent(self) -> None:
        persistent = self._offload.persistent_parameters
        for dtype in dict.fromkeys(param.dtype for param in persistent):
            alike = [param for param in persistent if param.dtype == dtype]
            alike[0].all_gather(alike)

    def running_module(self) -> nn.Module | None:
        """Returns the innermost module whose forward is running, of whichever model."""
        return None if self._callers[-1] is _SCRIPT else self._callers[-1]

    @torch.compiler.disable
    def gather_for_running_module(self, param: Any) -> None:
        """Gathers a parameter now, and from now on whenever that module runs, forward or backward."""
        self._forget_order()  # which also ends a prefetch of this parameter
        import_module(f"{_PACKAGE}.partition_parameters").register_external_parameter(self._callers[-1], param)
        with torch.no_grad():
            param.all_gather()

    def _forget_order(self) -> None:
        coordinator = self._offload.get_param_coordinator()
        if not coordinator.is_invalid_trace():
            coordinator._invalidate_trace()

    def release_all(self) -> None:
        """Releases the persistent parameters too. The model may have lost some by now, or gained plain ones."""
        ours = SimpleNamespace(named_parameters=lambda recurse: enumerate(self._params), ds_external_parameters=tuple)
        self._offload.get_param_coordinator().release_and_reset_all(ours)

    @property
    def gather_stream(self) -> torch.Stream:
        """The stream on which an accelerator gathers. It waits for no other by itself."""
        return getattr(self._offload, _GATHER_STREAM)

    # The forward pass

    @torch.compiler.disable
    def begin_forward(self) -> int:
        """From now on, a parameter that is read outside its own module is gathered. Returns `end_forward`'s token."""
        self._engine._forward_prologue((), {})
        self._callers.append(self._module)
        return len(self._callers) - 1

    @torch.compiler.disable
    def end_forward(self, token: int) -> None:
        del self._callers[token:]
        self._engine._forward_epilogue()

    def call_as_forward(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs a method under the root's hooks, which gather the parameters that it reads for its backward too."""
        attributes = vars(self._module)
        forward = attributes["forward"]

        def once(*args: Any, **kwargs: Any) -> Any:
            attributes["forward"] = forward
            return method(*args, **kwargs)

        attributes["forward"] = once
        try:
            return nn.Module._call_impl(self._module, *args, **kwargs)
        finally:
            attributes["forward"] = forward

    def recover(self, modules: Iterable[nn.Module]) -> None:
        """After a pass that raised, resets the counters of the modules' hooks and the order that they recorded."""
        self._offload.get_param_coordinator().release_backward_leftovers()
        self._forget_order()
        for module in modules:
            vars(module).update(ds_grads_remaining=0, applied_pre_backward_ref_cnt=0)

    # The backward pass

    def begin_backward(self, accumulating: Iterable[Any]) -> None:
        """The pass will add to the gradient shards of the parameters in `accumulating`, and overwrite the others."""
        while self._freed_buckets:
            bucket, like = self._freed_buckets.pop()
            bucket.buffer = torch.empty_like(like, device=self._device)
        zero = self._zero
        if not (gradient_shards := getattr(zero, _GRADIENT_SHARDS)):  # a model that only evaluates never has them
            for param in self._trained:
                dtype = zero._grad_accumulation_dtype(param)
                gradient_shards[param.ds_id] = torch.zeros_like(param.ds_tensor, dtype=dtype, requires_grad=False)
        zero._offload_boundary_param_ids = {param.ds_id for param in accumulating}
        zero.backward_prologue()
        self._depth = len(self._callers)

    def end_backward(self) -> None:
        """Reduces what is left in the buckets."""
        self._zero.overlapping_partition_gradients_reduce_epilogue()
        self._free_buckets()
        del self._callers[self._depth :]  # a recomputation stops early, and leaves its modules there

    def gradient_shard(self, param: Any) -> torch.Tensor:
        """Returns the mean gradient of the parameter's shard. It is fp32 if the parameters have several dtypes."""
        return getattr(self._zero, _GRADIENT_SHARDS)[param.ds_id]

    def _free_buckets(self) -> None:
        """Between backward passes, a device's memory is better left to the allocator."""
        if not self._trained or self._device.type == "cpu":
            return
        for bucket in self._zero.ipg_buckets.values():
            if bucket.buffer is not None:
                self._freed_buckets.append((bucket, bucket.buffer.to("meta")))
                bucket.buffer = None


def _initialize(module: nn.Module, trained: list[torch.Tensor], config: Config, hooks: _WeakHooks) -> Any:
    stage = import_module(f"{_PACKAGE}.stage3")
    kind = stage.DeepSpeedZeroOptimizer_Stage3
    set_up, create_hooks = kind._setup_for_real_optimizer, kind.create_reduce_and_remove_grad_hooks

    def set_up_without_gradients(zero: Any, **_: object) -> None:
        set_up(zero, allocate_grad_partitions=False)

    def create_hooks_without_gathering(zero: Any) -> None:
        """DeepSpeed gathers each parameter to hook its gradient, which only older versions of torch need."""
        with ExitStack() as stack:
            for param in trained:
                stack.enter_context(patched(param, all_gather=do_nothing, partition=do_nothing))
            create_hooks(zero)

    with (
        patched(stage, defragment=_unallocated_buffer, register_grad_hook=hooks.register),
        patched(
            kind,
            initialize_optimizer_states=do_nothing,
            _create_fp32_partitions=_without_masters,
            _setup_for_real_optimizer=set_up_without_gradients,
            create_reduce_and_remove_grad_hooks=create_hooks_without_gathering,
        ),
    ):
        return initialize(module, trained, config)


def _unallocated_buffer(shards: list[torch.Tensor]) -> torch.Tensor:
    """DeepSpeed would join the shards, by way of the host, for a step of its own that it never takes."""
    return shards[0].new_empty(()).expand(sum(shard.numel() for shard in shards))


def _without_masters(zero: Any, **_: object) -> None:
    zero.fp32_partitioned_groups_flat = [flat.detach() for flat in zero.fp16_partitioned_groups_flat]


def _is_deepspeeds_function(value: object) -> bool:
    return type(value) in (FunctionType, MethodType) and str(value.__module__).startswith("deepspeed.")


def check() -> None:
    import_for_checks()
    stage, offload = import_module(f"{_PACKAGE}.stage3"), import_module(f"{_PACKAGE}.parameter_offload")
    partitioning, zero = import_module(f"{_PACKAGE}.partition_parameters"), stage.DeepSpeedZeroOptimizer_Stage3
    require_attributes(stage, "defragment", "register_grad_hook")
    require_attributes(offload, "FWD_MODULE_STACK")
    require_attributes(import_module("deepspeed").DeepSpeedEngine, "_forward_prologue", "_forward_epilogue")
    require_attributes(zero, "_grad_accumulation_dtype", "create_reduce_and_remove_grad_hooks", "backward_prologue")
    require_attributes(nn.Module, CALL)
    require_names(zero.partition_grads, "_offload_boundary_param_ids", _GRADIENT_SHARDS)
    require_names(zero._setup_for_real_optimizer, "_create_fp32_partitions", "initialize_optimizer_states")
    require_names(offload.DeepSpeedZeRoOffload.__init__, _GATHER_STREAM, "persistent_parameters")
    require_names(partitioning.Init._convert_to_deepspeed_param, "ds_tensor", "ds_persist", "is_external_param")
    require_names(partitioning.Init._convert_to_deepspeed_param, "ds_shape", "ds_status")
    require_names(partitioning.Init._partition, "_partition_param")
    require_attributes(partitioning, "register_external_parameter")
