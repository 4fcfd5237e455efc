"""FSDP's parameter groups, one for the root and one for each block. Its private names that we use are here."""

import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState

from shardwright._compat.autograd import in_backward
from shardwright.engines.base import ParamInfo, param_info_of, register_alias
from shardwright.paths import ancestors
from shardwright.planning.plan import ModelPlan
from shardwright.planning.survey import PREPARED

if TYPE_CHECKING:
    from shardwright.engines.fsdp import Fsdp

_GATHERED = (TrainingState.FORWARD, TrainingState.PRE_BACKWARD)
_MATMULS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_CALL = nn.Module._call_impl.__code__


class Units:
    def __init__(self, engine: "Fsdp", root: Any, model: ModelPlan) -> None:
        self.engine, self.state = engine, root._get_fsdp_state()
        self.state._lazy_init()  # now, or whichever block is called first would take itself for the root
        self.groups = [group for state in self.state._state_ctx.all_states for group in _groups_of(state)]
        self.root = next(iter(_groups_of(self.state)), None)
        readers: dict[ParamInfo, Callable[[Any], Any]] = {}
        self.swapping = False
        for group in self.groups:
            members: list[Any] = [(param_info_of(param.sharded_param), param) for param in group.fsdp_params]
            group.wait_for_unshard = partial(self._gathered, group.wait_for_unshard, list(members))
            group.post_backward = partial(self._reduce, group, group.post_backward)
            for info, param in members:
                narrow = _is_narrowed(info, model) and not engine.options.compile
                param.param_dtype = model.compute.dtype if narrow else None
                readers[info] = partial(self._read, group, param, narrow)
                if any(type(owner).__setattr__ is not nn.Module.__setattr__ for owner, _ in info.owners):
                    param._setattr_on_modules = partial(self._swap, param._setattr_on_modules)
        for info, plain in engine.whole.items():
            readers[info] = _Twin(plain)
        for info, reader in readers.items():
            if engine.options.compile and info.spec.is_sharded and (info.block or not model.blocks):
                continue  # the compiler must see a plain table
            for owner, name in info.owners:
                if not isinstance(owner._parameters, _Table):
                    owner._parameters = _Table(owner._parameters)
                owner._parameters.readers[name] = reader

    def _gathered(self, wait: Callable[[], None], unwatched: list[tuple[ParamInfo, Any]]) -> None:
        if torch.is_inference_mode_enabled():  # the gathered tensors are kept, and must serve training too
            with torch.inference_mode(False), torch.no_grad():
                wait()
        else:
            wait()
        if unwatched and hasattr(unwatched[0][1], "_unsharded_param"):
            for info, param in unwatched:
                register_alias(param._unsharded_param, info)  # `parameters()` yields it until the next backward pass
                if info.trains:
                    self.engine.gradient_state.attach(info, param._unsharded_param)
            unwatched.clear()

    def _reduce(self, group: Any, reduce: Callable[..., None], *unused: Any) -> None:
        """Gives every rank the same gradients to reduce, in one dtype."""
        params = [param for param in group.fsdp_params if hasattr(param, "_unsharded_param")]
        ran = group._training_state == TrainingState.PRE_BACKWARD and self.engine.gradient_state.running
        if ran or any(param._unsharded_param.grad is not None for param in params):
            for param in params:
                whole = param._unsharded_param
                if whole.grad is None:
                    if whole.requires_grad:
                        zeros = torch.zeros(whole.shape, dtype=param.orig_dtype, device=group.device)
                        param.unsharded_accumulated_grad = zeros
                elif whole.dtype != param.orig_dtype:
                    param.unsharded_accumulated_grad, whole.grad = whole.grad.to(param.orig_dtype), None
        reduce()

    def _swap(self, assign: Callable[[Any], None], value: Any) -> None:
        """A module's own `__setattr__`, such as an RNN's, reads the attribute that it replaces."""
        self.swapping = True
        try:
            assign(value)
        finally:
            self.swapping = False

    def _read(self, group: Any, param: Any, narrowed: bool, value: Any) -> Any:
        """Gathers a weight that is read outside its block's forward, as by a parent or through a method."""
        if self.swapping:
            return value
        if group._training_state not in _GATHERED or value is param.sharded_param:
            if not self._computing():
                return param.sharded_param
            group.unshard()
            group.wait_for_unshard()
            value = param._unsharded_param
            if group is not self.root or torch.is_grad_enabled():
                value = value.clone()  # nothing would gather it again for the backward
            if group is not self.root:
                group._to_sharded()
        if narrowed and not torch.is_autocast_enabled(group.device.type):
            return value.to(param.orig_dtype)
        return value

    def _computing(self) -> bool:
        boundary = vars(self.engine.module).get(PREPARED)
        if (boundary and boundary.inside) or in_backward():
            return True
        frame: Any = sys._getframe()
        while frame and frame.f_code is not _CALL:
            frame = frame.f_back
        return frame is not None

    def finish_backward(self) -> None:
        """Reduces gradients that came after their block's turn, or with no block's hook to see them."""
        if any(_has_gradient(group) for group in self.groups):
            self.state._root_post_backward_final_callback()

    def count_turns(self) -> int:
        """One for each group that the backward pass has gathered, and another once it has reduced it."""
        turns = {TrainingState.PRE_BACKWARD: 1, TrainingState.POST_BACKWARD: 2}
        return sum(turns.get(group._training_state, 0) for group in self.groups)

    def reset(self) -> None:
        """After a pass that raised: drops the gradients that were not reduced, and lets FSDP end the iteration."""
        for group in self.groups:
            for param in group.fsdp_params:
                param.unsharded_accumulated_grad = None
                if hasattr(param, "_unsharded_param"):
                    param._unsharded_param.grad = None
        self.state._state_ctx.iter_forward_root = None
        self.state._root_post_backward_final_callback()  # `reset_iter_state` is newer than the torch that we support
        self.reshard()

    def reshard(self) -> None:
        for group in self.groups:
            group._to_sharded()


def _groups_of(state: Any) -> list[Any]:
    groups = getattr(state, "_fsdp_param_groups", None)
    return list(filter(None, [state._fsdp_param_group] if groups is None else groups))


def _has_gradient(group: Any) -> bool:
    return any(hasattr(p, "_unsharded_param") and p._unsharded_param.grad is not None for p in group.fsdp_params)


def _is_narrowed(info: ParamInfo, model: ModelPlan) -> bool:
    """Whether autocast would narrow it at every use, so that it can be gathered at half the size."""
    compute = model.compute
    if not compute.autocast or info.dtype != torch.float32 or set(compute.kept) & set(ancestors(info.fqn)):
        return False
    return all(type(owner) in _MATMULS or type(owner).__name__ == "Conv1D" for owner, _ in info.owners)


class _Twin:
    """Reads a whole weight as the plain tensor it was. Freezing either of the two freezes both."""

    def __init__(self, plain: torch.Tensor) -> None:
        self.plain, self.required = plain, plain.requires_grad

    def __call__(self, shown: torch.Tensor) -> torch.Tensor:
        if self.plain.requires_grad != shown.requires_grad:
            self.required = not self.required
            self.plain.requires_grad_(self.required)
            shown.requires_grad_(self.required)
        return self.plain


class _Table(dict[str, Any]):
    """A module's parameters. `parameters()` yields what is stored; reading an attribute gives what can compute."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.readers: dict[str, Callable[[Any], Any]] = {}

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        reader = self.readers.get(name)
        return value if reader is None else reader(value)
