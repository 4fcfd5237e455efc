"""Between uses, a ZeRO-3 parameter is an empty tensor. Reading or editing it would silently do nothing."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from shardwright.errors import ShardwrightError
from shardwright.nested import tensors_in

_NEED_NO_VALUES = ("grad", "_grad", "requires_grad_", "new_zeros", "new_ones", "new_full", "new_empty", "new_tensor")


class _Released(nn.Parameter):
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        name = function.__self__.__name__ if name in ("__get__", "__set__") else name
        with torch._C.DisableTorchFunctionSubclass():
            empty = any(type(t) is cls and not t.numel() and t.ds_numel for t in tensors_in(args))  # type: ignore[attr-defined]
            refused = empty and name not in _NEED_NO_VALUES and _comes_from_the_script()
            result = None if refused and name == "data" else function(*args, **kwargs or {})
        if refused and (name in ("data", "__setitem__") or name.startswith("_foreach") or tensors_in(result)):
            raise ShardwrightError(
                f"under ZeRO-3 a parameter is empty outside the model's forward, so `{name}` cannot use its values.",
                "Use sw.state_dict() and model.load_state_dict(), sw.EMA, or engine='fsdp'.",
            )
        return result


def _comes_from_the_script() -> bool:
    frame: Any = sys._getframe(2)
    while frame and frame.f_globals.get("__name__", "").startswith("torch."):
        frame = frame.f_back
    return not (frame and frame.f_globals.get("__name__", "").startswith(("deepspeed.", "shardwright.")))


def guard(params: Iterable[torch.Tensor], on: bool) -> None:
    """It is off from a forward pass to the step, where it would slow every operator."""
    before, after = (nn.Parameter, _Released) if on else (_Released, nn.Parameter)
    for param in params:
        if type(param) is before:
            param.__class__ = after
