"""The marks by which torch's optimizers, schedulers and GradScaler know about each other."""

import functools
import importlib
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from shardwright._compat.patching import patched
from shardwright._compat.probes import require

STEP_WAS_CALLED = "_opt_called"  # on an optimizer; without it a scheduler warns that it was stepped first


def mark_as_wrapped(step: Callable[..., Any]) -> None:
    """Keeps torch from wrapping a `step` in its hooks, and a scheduler from wrapping it to see that it is called."""
    vars(step).update(hooked=True, _wrapped_by_lr_sched=True)


def is_scheduler_wrapper(step: object) -> bool:
    return hasattr(step, "_wrapped_by_lr_sched")


def step_without_hooks(optimizer: Optimizer) -> Callable[..., Any]:
    """Returns the unbound `step` of the optimizer's class, which runs no hook of the user's."""
    step: Any = type(optimizer).step
    while getattr(step, "hooked", False) and hasattr(step, "__wrapped__"):
        step = step.__wrapped__
    return step


def _step_hook_tables(optimizer: Optimizer) -> list[dict[int, Any]]:
    module: Any = importlib.import_module("torch.optim.optimizer")
    own = [vars(optimizer).get(name, {}) for name in ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")]
    return [*own, module._global_optimizer_pre_hooks, module._global_optimizer_post_hooks]


def with_hooks_outside(optimizer: Optimizer, step: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `step` inside the optimizer's step hooks. They do not run again where it calls the optimizer's own."""

    def without_hooks(_optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        tables = [(table, dict(table)) for table in _step_hook_tables(optimizer)]
        for table, _ in tables:
            table.clear()
        try:
            return step(*args, **kwargs)
        finally:
            for table, hooks in tables:
                table.update(hooks)

    return functools.partial(Optimizer.profile_hook_step(without_hooks), optimizer)


def is_hook_table(attribute: str) -> bool:
    """Whether an optimizer keeps registered hooks under this name."""
    return attribute.endswith("_hooks")


def take_over_unscaling(optimizer: Optimizer) -> None:
    """Has a GradScaler leave the gradients scaled, and show itself to `step` instead."""
    vars(optimizer)["_step_supports_amp_scaling"] = True


def is_stepped_by_scaler(optimizer: Optimizer) -> bool:
    """Whether a GradScaler is calling `step`, and has left unscaling to it."""
    return "found_inf" in vars(optimizer)


@contextmanager
def choosing_foreach(kind: type, on_cpu: bool) -> Iterator[None]:
    """Has optimizers treat tensors of this class as plain ones when they choose, and if asked the CPU as a GPU."""
    module: Any = importlib.import_module("torch.optim.optimizer")
    devices = [*module._get_foreach_kernels_supported_devices(), *(["cpu"] if on_cpu else [])]
    kinds = [*module._foreach_supported_types, kind]
    with patched(module, _foreach_supported_types=kinds, _get_foreach_kernels_supported_devices=lambda: devices):
        yield


def check() -> None:
    optimizer = torch.optim.SGD([torch.zeros(1, device="cpu", requires_grad=True)])
    calls: list[None] = []
    optimizer.register_step_pre_hook(lambda *_: calls.append(None))
    step_without_hooks(optimizer)(optimizer)
    require(not calls, "an optimizer's hooks run in a wrapper around its step")
    require(any(is_hook_table(name) and value for name, value in vars(optimizer).items()), "hooks lie in these tables")
    with_hooks_outside(optimizer, optimizer.step)()
    require(len(calls) == 1, "hooks can be moved out of an optimizer's step")
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    require(is_scheduler_wrapper(vars(optimizer).get("step")), "a scheduler marks the step that it wraps")
    vars(optimizer)[STEP_WAS_CALLED] = True
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        scheduler.step()
    require(not caught, f"a scheduler reads {STEP_WAS_CALLED}")
