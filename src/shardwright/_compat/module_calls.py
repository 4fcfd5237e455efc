"""The private methods through which an `nn.Module` is called, moved and cast, and the hooks that a call runs."""

import sys
from types import FrameType
from typing import Any

import torch
from torch import nn

from shardwright._compat.probes import require

CALL = "_call_impl"  # `module(...)` looks it up on the instance; it runs the hooks and `forward`
APPLY = "_apply"  # `.to()`, `.half()` and their kind look it up on the instance, and give it a function of a tensor

_CALL_CODE = nn.Module._call_impl.__code__


def in_module_call() -> bool:
    """Returns whether this thread is inside the call of any module."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not _CALL_CODE:
        frame = frame.f_back
    return frame is not None


def innermost_call() -> nn.Module | None:
    """Returns the module whose call this thread entered last, of those that it has not left."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not _CALL_CODE:
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def run_forward_pre_hooks(module: nn.Module, args: Any, kwargs: Any) -> None:
    """Runs the module's own hooks as before its forward, but drops the inputs that they return."""
    for key, hook in list(module._forward_pre_hooks.items()):
        if key in module._forward_pre_hooks_with_kwargs:
            hook(module, args, kwargs)
        else:
            hook(module, args)


def run_forward_hooks(module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
    """Runs the module's own hooks as after its forward, and returns the output as they leave it."""
    for key, hook in list(module._forward_hooks.items()):
        if key in module._forward_hooks_with_kwargs:
            result = hook(module, args, kwargs, output)
        else:
            result = hook(module, args, output)
        if result is not None:
            output = result
    return output


def check() -> None:
    module = nn.Identity()
    seen: list[object] = []
    module.register_forward_pre_hook(lambda *given: seen.append(len(given)))
    module.register_forward_pre_hook(lambda *given: seen.append(len(given)), with_kwargs=True)
    module.register_forward_hook(lambda *given: given[-1] + len(given))
    module.register_forward_hook(lambda *given: given[-1] * len(given), with_kwargs=True)
    run_forward_pre_hooks(module, (1,), {})
    require(run_forward_hooks(module, (1,), {}, 1) == module(1) == 16, "a call runs these forward hooks")
    require(seen == [2, 3, 2, 3], "a call runs these forward pre-hooks")

    module = nn.Identity()
    vars(module)["forward"] = in_module_call
    require(module(), "a module's call can be found on the stack")
    vars(module)["forward"] = innermost_call
    require(module() is module, "the module of a call can be found on the stack")
    vars(module)[CALL] = lambda: "called"
    require(module() == "called", f"calling a module goes through its {CALL}")
    vars(module)[APPLY] = lambda change, **_: change(torch.empty(0, device="meta")).dtype
    results: list[object] = [module.half(), module.to(torch.float16)]
    require(results == [torch.float16] * 2, f"casting a module goes through its {APPLY}")
