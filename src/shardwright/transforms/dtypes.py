"""Lets modules of different dtypes work side by side."""

from typing import Any

import torch
from torch import nn

from shardwright._compat.layers import RunningNorm
from shardwright.nested import map_tensors
from shardwright.paths import ancestors
from shardwright.planning.blocks import is_callable
from shardwright.planning.dtypes import HALVES
from shardwright.planning.plan import ModelPlan
from shardwright.transforms.override import Override

_NORMS = (nn.LayerNorm, nn.GroupNorm, RunningNorm)


class _OwnDtypeForward(Override):
    """Runs a module in its own dtype, with autocast off, and casts its outputs to the dtype `around` it."""

    def __init__(self, module: nn.Module, dtype: torch.dtype, around: torch.dtype, device_type: str) -> None:
        super().__init__(module, "forward")
        self.dtype, self.around, self.device_type = dtype, around, device_type

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_tensors((args, kwargs), lambda t: t.to(self.dtype) if t.is_floating_point() else t)
        with torch.autocast(self.device_type, enabled=False):
            output = self.__wrapped__(*args, **kwargs)
        return map_tensors(output, lambda t: t.to(self.around) if t.dtype in (*HALVES, torch.float64) else t)


class _MatchInput:
    """The CPU's norm kernels refuse an input that is wider than their weight, and its autocast does not help."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def __call__(self, _module: nn.Module, args: Any) -> Any:
        return map_tensors(args, lambda t: t.to(self.dtype))


def separate_dtypes(model: ModelPlan, device: torch.device) -> None:
    """Wraps the modules that compute in a dtype of their own."""
    compute, modules = model.compute, model.survey.by_fqn
    if not compute.kept and not compute.autocast:
        return
    kept, wrapped = set(compute.kept), set()
    for info in model.tensors:
        if info.kind != "parameter" or not info.dtype.is_floating_point:
            continue
        fqns = ancestors(info.fqn)[::-1]
        callers = [fqn for fqn in fqns if fqn in modules and is_callable(modules[fqn])]
        if not kept.isdisjoint(fqns) and callers:
            top = next(fqn for fqn in fqns if fqn in kept)
            fqn = next((fqn for fqn in callers if len(fqn) >= len(top)), callers[-1])
            if fqn not in wrapped and not isinstance(vars(modules[fqn]).get("forward"), _OwnDtypeForward):
                wrapped.add(fqn)
                _OwnDtypeForward(modules[fqn], info.dtype, compute.dtype, device.type)
        elif compute.autocast and device.type == "cpu" and info.dtype in HALVES:
            for owner, name in info.owners:
                if name == "weight" and isinstance(owner, _NORMS):
                    owner.register_forward_pre_hook(_MatchInput(info.dtype))
