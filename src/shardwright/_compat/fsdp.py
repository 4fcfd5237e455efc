"""FSDP2's internal state, behind three small classes.

The terms are FSDP's. A *parameter group* is the parameters of one `fully_shard` call, which are gathered and reduced
together. The *sharded parameter* is the DTensor that an optimizer steps. The *unsharded parameter* is the tensor that
stands in the module while the group is gathered; FSDP makes it at the first all-gather, and keeps the object. It is a
plain one, or a DTensor in a layer that tensor parallelism has split.

The public calls fall short: `set_reduce_scatter_unused_params` and `reset_iter_state` are newer than torch 2.11,
`MixedPrecisionPolicy` has one dtype for a whole group, and `reshard()` does nothing to the root during its forward.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup, RegisterPostBackwardFunction
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState, FSDPStateContext

from shardwright._compat.probes import require, require_attributes

Wrapper = Callable[[Callable[[], None]], None]  # is given FSDP's own method, and must call it

_IN_USE = (TrainingState.FORWARD, TrainingState.PRE_BACKWARD)
_BACKWARD_COLLECTIVES = {TrainingState.PRE_BACKWARD: 1, TrainingState.POST_BACKWARD: 2}


class Parameter:
    """One parameter that FSDP manages."""

    def __init__(self, param: Any) -> None:
        self._param = param
        self.sharded: nn.Parameter = param.sharded_param

    def unsharded(self) -> nn.Parameter:
        """Raises if the group has never been gathered."""
        return self._param._unsharded_param

    def gather_in(self, dtype: torch.dtype | None) -> None:
        """Sets the dtype of the unsharded parameter, before the first all-gather. None is the sharded one's."""
        self._param.param_dtype = dtype

    def reduce_instead(self, gradient: torch.Tensor | None) -> None:
        """Has the group's next reduction take this in place of the unsharded parameter's `.grad`."""
        self._param.unsharded_accumulated_grad = gradient

    def keep_memory(self) -> None:
        """From now on, resharding leaves the unsharded parameter its memory, until `free`."""
        self._param.free_unsharded_param = lambda: None

    def free(self) -> None:
        FSDPParam.free_unsharded_param(self._param)

    def wrap_lookup(self, wrapper: Wrapper) -> None:
        """Wraps FSDP's read of the module's attribute after `load_state_dict`, where it expects the sharded one."""
        self._param.reset_sharded_param = partial(wrapper, self._param.reset_sharded_param)

    def wrap_registration(self, wrapper: Wrapper) -> None:
        """Wraps putting the sharded or the unsharded parameter into its modules."""
        register = self._param._setattr_on_modules
        self._param._setattr_on_modules = lambda value: wrapper(partial(register, value))


class _Announcing(FSDPParamGroup):
    """A class, since `ParameterGroup.before_unshard` sets and deletes the method on the instance."""

    callbacks: list[Callable[[], None]]
    postpones = False

    def unshard(self, *args: Any, **kwargs: Any) -> None:
        if self._all_gather_result is None and not self.is_unsharded:
            for callback in self.callbacks:
                callback()
        if not self.postpones:
            super().unshard(*args, **kwargs)


class ParameterGroup:
    """The parameters of one `fully_shard` call."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self.device: torch.device = group.device
        self.params = [Parameter(param) for param in group.fsdp_params]

    def is_unsharded(self) -> bool:
        return self._group.is_unsharded

    def is_in_use(self) -> bool:
        """Returns whether its module's forward or backward is running."""
        return self._group._training_state in _IN_USE

    def is_in_backward(self) -> bool:
        """Returns whether the backward pass has reached its module, and has not reduced its gradients yet."""
        return self._group._training_state == TrainingState.PRE_BACKWARD

    def backward_collectives(self) -> int:
        """Returns 1 once this backward pass has gathered the group, and 2 once it has also reduced it."""
        return _BACKWARD_COLLECTIVES.get(self._group._training_state, 0)

    def unshard(self) -> None:
        self._group.unshard()
        self._group.wait_for_unshard()

    def wait_for_unshard(self) -> None:
        self._group.wait_for_unshard()

    def reshard(self) -> None:
        self._group._to_sharded()

    def wrap_wait_for_unshard(self, wrapper: Wrapper) -> None:
        """Wraps the end of an all-gather, which makes and registers the unsharded parameters."""
        self._group.wait_for_unshard = partial(wrapper, self._group.wait_for_unshard)

    def wrap_post_backward(self, wrapper: Wrapper) -> None:
        """Wraps the reduction of the gradients, which is called for every group in every backward pass."""
        post_backward = self._group.post_backward
        self._group.post_backward = lambda *_unused: wrapper(post_backward)

    def wrap_reshard(self, wrapper: Wrapper) -> None:
        """Wraps freeing the unsharded parameters, which is also called if they are freed already."""
        self._group._to_sharded = partial(wrapper, self._group._to_sharded)

    def before_all_gather(self, callback: Callable[[], None]) -> None:
        """Adds a callback before each all-gather that FSDP starts for the group, prefetches included."""
        self._announcing().callbacks.append(callback)

    def postpone_all_gathers(self) -> None:
        """Has FSDP start none for the group, and so prefetch none. Whoever wraps the wait for one must gather."""
        self._announcing().postpones = True

    def _announcing(self) -> _Announcing:
        if not isinstance(self._group, _Announcing):
            self._group.__class__ = _Announcing
            self._group.callbacks = []
        return self._group

    def gather_after_current_stream(self) -> None:
        """Has the next all-gather, which runs on streams of its own, wait for the work that is queued so far."""
        event = self._group.device_handle.Event()
        event.record()
        self._group._wait_all_gather_streams_on_event(event)

    @contextmanager
    def before_unshard(self, callback: Callable[[], None]) -> Iterator[None]:
        """Calls back before each request to gather the group, also if it is gathered already."""
        unshard = self._group.unshard

        def announced(*args: Any, **kwargs: Any) -> None:
            callback()
            unshard(*args, **kwargs)

        self._group.unshard = announced
        try:
            yield
        finally:
            del self._group.unshard


class Root:
    """The outermost module that was given to `fully_shard`, with the parameter groups of all modules inside it."""

    def __init__(self, module: Any) -> None:
        self._state = module._get_fsdp_state()
        self._state._lazy_init()  # now, or whichever block is called first would take itself for the root
        states = self._state._state_ctx.all_states
        self.groups = [ParameterGroup(group) for state in states for group in _groups_of(state)]
        self.own_group = self.groups[0] if _groups_of(self._state) else None

    def finish_backward(self) -> None:
        """Reduces each group that this backward pass has not, and ends the pass for FSDP."""
        self._state._root_post_backward_final_callback()

    def abandon_forward(self) -> None:
        self._state._state_ctx.iter_forward_root = None


def _groups_of(state: Any) -> list[Any]:
    if "_fsdp_param_groups" in vars(state):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []  # torch 2.11


def is_view(tensor: torch.Tensor) -> bool:
    """An in-place operator on a view drops the hook that FSDP has put on it."""
    return tensor._is_view()


def _require_use(function: Any, *names: str) -> None:
    """Building a parameter group takes a process group, so this looks at the attributes that FSDP's code names."""
    code = inspect.unwrap(function).__code__
    for name in names:
        require(name in code.co_names, f"FSDP's {code.co_name} uses {name}")


def check() -> None:
    _require_use(FSDPParamGroup.unshard, "_all_gather_result", "is_unsharded")
    _require_use(FSDPParamGroup._prefetch_unshard, "unshard")
    require_attributes(FSDPModule, "_get_fsdp_state")
    require_attributes(FSDPParamGroup, "is_unsharded", "_to_sharded", "_wait_all_gather_streams_on_event")
    _require_use(FSDPParamGroup.reshard, "_to_sharded")
    require_attributes(FSDPStateContext(), "all_states", "iter_forward_root")
    _groups_of(FSDPState())
    _require_use(FSDPState._lazy_init, "_state_ctx", "all_states")
    _require_use(FSDPState._root_post_backward_final_callback, "post_backward")
    _require_use(RegisterPostBackwardFunction.backward, "post_backward")
    _require_use(FSDPParamGroup.pre_forward, "unshard", "wait_for_unshard", "_training_state", "FORWARD")
    _require_use(FSDPParamGroup.pre_backward, "unshard", "wait_for_unshard", "_training_state", "PRE_BACKWARD")
    _require_use(FSDPParamGroup.post_backward, "fsdp_params", "unsharded_accumulated_grad", "POST_BACKWARD")
    _require_use(vars(FSDPParam)["all_gather_inputs"].fget, "param_dtype")
    _require_use(FSDPParam.to_unsharded, "_unsharded_param", "_setattr_on_modules")
    _require_use(FSDPParam.to_sharded, "sharded_param", "_setattr_on_modules", "free_unsharded_param")
    _require_use(FSDPParam.reset_sharded_param, "getattr", "_sharding_spec")
    base = torch.empty(2, device="meta")
    require(is_view(base[:1]) and not is_view(base), "a tensor tells whether it is a view")
