"""An optimizer that was left out of `prepare` either steps rightly or is refused."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardwright.engines.weights import Weight, weight_of
from shardwright.errors import ShardwrightError
from shardwright.nested import is_distributed
from shardwright.options import Options
from shardwright.paths import shown
from shardwright.step.gradients import state_of
from shardwright.step.loss import multiplied_outside
from shardwright.step.window import Window
from shardwright.training import audit
from shardwright.training.closures import Closure
from shardwright.training.rebind import check_optimizer
from shardwright.training.stepper import after_step, refuse_step_inside_backward, stepping

_WINDOW = "_shardwright_window"
_FIX = "Pass it to prepare(): model, opt = prepare(model, opt)."


@functools.cache
def guard_other_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_any_step)


def _before_any_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if stepping:  # the prepared optimizer itself, or one that it wraps, as a lookahead does
        return None
    params = [param for group in optimizer.param_groups for param in group["params"]]
    weights = [weight for param in params if (weight := _checked(optimizer, param))]
    if all(weight.engine.traits.one_process for weight in weights):
        return None
    refuse_step_inside_backward()
    window: Window | None = vars(optimizer).get(_WINDOW)
    if window is None or window.weights != weights:
        here = weights[0].engine.here
        vars(optimizer).pop(_WINDOW, None)  # or the copy that the check steps would carry it
        check_optimizer(optimizer, here)
        if window is None:
            window = Window(Options(), here)
            optimizer.register_step_post_hook(_after_step)
        vars(optimizer)[_WINDOW] = window
        window.hold(weights, listen=False)
        audit.enrol(optimizer, window)
    for engine in window.members:
        engine.follow_changes()

    def finish_gradients() -> None:
        for engine in window.members:
            with engine.editing():  # which frees gathered copies that the step would leave stale
                pass
        window.ready_for_step()

    closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure) or window.count_passes() != window.passes:
        finish_gradients()
    if not callable(closure):
        return None
    wrapped = Closure(closure, window, finish_gradients)
    return ((args[0], wrapped, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": wrapped})


def _checked(optimizer: Optimizer, param: torch.Tensor) -> Weight | None:
    name, weight = type(optimizer).__name__, weight_of(param)
    if weight is None:
        if param in multiplied_outside and param.grad is not None:
            raise ShardwrightError(
                f"this {name} was not prepared, and its gradients come from a loss that sw.backward() multiplied by "
                "a weight or by fp16's scale.",
                _FIX,
            )
        return None
    engine = weight.engine
    model = (engine.adopter() if engine.adopter else None) or engine
    options = model.options
    asks = options.accumulate > 1 or options.max_grad_norm or options.precision == "fp16" or options.offload
    weighted = weight.index in state_of(engine).weighted
    if weight.param is not param or engine.traits.operands not in ("all", "rows") or asks or weighted:
        raise ShardwrightError(f"this {name} holds {shown(weight.path)}, but was not prepared with its model.", _FIX)
    return weight


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    window = optimizer.__dict__.get(_WINDOW)
    if window is not None and not stepping:
        window.close(stepped=True)
        params = (param for group in optimizer.param_groups for param in group["params"])
        after_step(window, [param for param in params if weight_of(param) is None and not is_distributed(param)])
