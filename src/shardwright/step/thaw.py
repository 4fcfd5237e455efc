"""Hidden parameters that were frozen for want of an optimizer, and the optimizer that comes after all.

`prepare` freezes a hidden parameter that no optimizer of the call holds, since plain PyTorch would never update it.
An optimizer that took it *before* that did mean to train it, so preparing that optimizer *thaws* the parameter. One
that takes it afterwards has only found it in `model.parameters()`, where we registered it, and it stays frozen.
"""

import functools
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from shardwright.engines.base import ParamInfo, param_info_of
from shardwright.errors import ShardwrightError
from shardwright.log import dtype_text
from shardwright.paths import display_path, fqn_of
from shardwright.planning.dtypes import param_dtype
from shardwright.planning.plan import ModelPlan
from shardwright.step.changes import changes_of
from shardwright.step.gradients import state_of
from shardwright.transforms.hidden import Hidden

_FIX = "Pass the optimizer to the same call as its model: model, opt = prepare(model, opt)."


@dataclass(frozen=True)
class _Frozen:
    path: str
    holder: "weakref.ref[Hidden]"


_frozen: WeakIdKeyDictionary = WeakIdKeyDictionary()  # parameter → `_Frozen`
_taken_frozen: WeakIdKeyDictionary = WeakIdKeyDictionary()  # optimizer → the ids of those that it took afterwards


def note_frozen(model: ModelPlan) -> None:
    """Remembers what the plan has just frozen. It comes before an engine replaces the tensors."""
    _watch_new_groups()
    holder = next(module for module in model.survey.root.modules() if isinstance(module, Hidden))
    for info in model.frozen:
        _frozen[info.tensor] = _Frozen(info.path, weakref.ref(holder))


@functools.cache
def _watch_new_groups() -> None:
    """torch has no hook for an optimizer's construction, but each of its groups passes through this method."""
    add_param_group = Optimizer.add_param_group

    @functools.wraps(add_param_group)
    def add_and_note(optimizer: Optimizer, param_group: dict[str, Any]) -> None:
        add_param_group(optimizer, param_group)
        if ids := [id(param) for param in param_group["params"] if param in _frozen]:
            _taken_frozen.setdefault(optimizer, set()).update(ids)

    Optimizer.add_param_group = add_and_note  # type: ignore[method-assign, assignment]


def awaiting_thaw(optimizer: Optimizer) -> list[torch.Tensor]:
    """Returns the frozen parameters that the optimizer held before they were frozen."""
    if not _frozen:
        return []
    later = _taken_frozen.get(optimizer, ())
    params = (param for group in optimizer.param_groups for param in group["params"])
    return [param for param in params if param in _frozen and id(param) not in later and not param.requires_grad]


def refuse_frozen(optimizer: Optimizer) -> None:
    """Stops the step of an optimizer that was never prepared, and whose parameters have had no gradient."""
    if params := awaiting_thaw(optimizer):
        raise _refusal(optimizer, params[0], "so it got no gradient")


def require_thawable(optimizer: Optimizer) -> None:
    for param in awaiting_thaw(optimizer):
        if (info := param_info_of(param)) and (reason := why_it_stays_frozen(info)):
            raise _refusal(optimizer, param, reason)


def why_it_stays_frozen(info: ParamInfo) -> str | None:
    """Returns the end of a sentence if a parameter that was prepared frozen cannot come to train."""
    engine, precision = info.engine, info.engine.options.precision
    if info.spec.is_sharded and not engine.capabilities.uses_dtensors:
        return f"and {engine.capabilities.spelled} cannot take that back"
    if param_dtype(info.dtype, trains=True, precision=precision, target=info.dtype) != info.dtype:
        return f"and kept in {dtype_text(info.dtype)} with no fp32 master"
    return None


def _refusal(optimizer: Optimizer, param: torch.Tensor, consequence: str) -> ShardwrightError:
    return ShardwrightError(
        f"this {type(optimizer).__name__} holds {display_path(_frozen[param].path)}, which is not registered. "
        f"No optimizer that came with its model held it, so it was frozen, {consequence}.",
        _FIX,
    )


def thaw_normalized(optimizer: Optimizer) -> None:
    """Thaws the parameters that no engine runs, so that they are planned as the script left them."""
    for param in awaiting_thaw(optimizer):
        if param_info_of(param) is None:
            _unfreeze(param)


def thaw(optimizer: Optimizer) -> None:
    """Thaws the parameters of models that were prepared earlier. All ranks call it."""
    infos = []
    for param in awaiting_thaw(optimizer):
        info = param_info_of(param)
        assert info is not None
        _unfreeze(param)
        infos.append(info)
    start_training(infos)


def start_training(infos: list[ParamInfo]) -> None:
    """Has the engines synchronize parameters that were prepared frozen. All ranks call it."""
    unsharded: list[ParamInfo] = []
    for info in infos:
        if info.spec.is_sharded or info.engine.capabilities.one_process:
            info.tensor.requires_grad_(True)
            info.trains = True
            if state_of(info.engine).nodes:
                state_of(info.engine).watch()
        else:
            unsharded.append(info)
    for engine in dict.fromkeys(info.engine for info in unsharded):
        changes_of(engine).readopt([info for info in unsharded if info.engine is engine])


def _unfreeze(param: torch.Tensor) -> None:
    frozen = _frozen.pop(param)
    param.requires_grad_(True)
    if (holder := frozen.holder()) is not None:
        holder.show(fqn_of(frozen.path))
