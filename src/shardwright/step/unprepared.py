"""An optimizer that was left out of `prepare` either steps rightly or is refused."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardwright.engines.base import ParamInfo, param_info_of
from shardwright.errors import ShardwrightError
from shardwright.nested import is_dtensor
from shardwright.options import Options
from shardwright.paths import display_path
from shardwright.step import audit
from shardwright.step.closures import Closure
from shardwright.step.gradients import state_of
from shardwright.step.loss import multiplied_outside
from shardwright.step.rebind import check_optimizer
from shardwright.step.stepper import after_step, ready_for_step, refuse_step_inside_backward, stepping
from shardwright.step.thaw import refuse_frozen
from shardwright.step.window import Window

_WINDOW = "_shardwright_window"
_FIX = "Pass it to prepare(): model, opt = prepare(model, opt)."


@functools.cache
def guard_other_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_any_step)


def _before_any_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if stepping:  # the prepared optimizer itself, or one that it wraps, as a lookahead does
        return None
    refuse_frozen(optimizer)
    params = [param for group in optimizer.param_groups for param in group["params"]]
    infos = [info for param in params if (info := _checked(optimizer, param))]
    if all(info.engine.capabilities.one_process for info in infos):
        return None
    refuse_step_inside_backward()
    window: Window | None = vars(optimizer).get(_WINDOW)
    if window is None or window.params != infos:
        mesh = infos[0].engine.mesh
        check_optimizer(optimizer, by_owners=False)
        if window is None:
            window = Window(Options(), mesh)
            optimizer.register_step_post_hook(_after_step)
        vars(optimizer)[_WINDOW] = window
        window.hold(infos, listen=False)
        audit.enrol(optimizer, window)
    for engine in window.members:
        engine.changes.follow()

    def finish_gradients() -> None:
        for engine in window.members:
            with engine.stepping():  # which frees gathered copies that the step would leave stale
                pass
        ready_for_step(window)

    closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure) or window.count_passes() != window.passes:
        finish_gradients()
    if not callable(closure):
        return None
    wrapped = Closure(closure, window, finish_gradients)
    return ((args[0], wrapped, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": wrapped})


def _checked(optimizer: Optimizer, param: torch.Tensor) -> ParamInfo | None:
    name, info = type(optimizer).__name__, param_info_of(param)
    if info is None:
        if param in multiplied_outside and param.grad is not None:
            raise ShardwrightError(
                f"this {name} was not prepared, and its gradients come from a loss that sw.backward() multiplied by "
                "a weight or by fp16's scale.",
                _FIX,
            )
        return None
    engine = info.engine
    model = (engine.adopter() if engine.adopter else None) or engine
    options = model.options
    asks = options.accumulate > 1 or options.max_grad_norm or options.precision == "fp16" or options.offload
    weighted = info.index in state_of(engine).weighted
    if info.tensor is not param or not engine.capabilities.steps_model_params or asks or weighted:
        raise ShardwrightError(
            f"this {name} holds {display_path(info.path)}, but was not prepared with its model.", _FIX
        )
    return info


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    window = optimizer.__dict__.get(_WINDOW)
    if window is not None and not stepping:
        window.close(stepped=True)
        params = (param for group in optimizer.param_groups for param in group["params"])
        after_step(window, [param for param in params if param_info_of(param) is None and not is_dtensor(param)])
