"""Between uses, a ZeRO-3 parameter is an empty tensor. Reading or editing it would silently do nothing."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from shardwright._compat.subclasses import GRAD_ATTRIBUTES, name_of, subclasses_disabled
from shardwright._compat.zero3 import is_released
from shardwright.errors import ShardwrightError
from shardwright.nested import tensors_in

_NEED_NO_VALUES = (*GRAD_ATTRIBUTES, "requires_grad_", "new_zeros", "new_ones", "new_full", "new_empty", "new_tensor")


class _Released(nn.Parameter):
    """The class of a guarded parameter. It refuses the script's operators while the parameter is empty."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(function)
        with subclasses_disabled():
            empty = any(type(tensor) is cls and is_released(tensor) for tensor in tensors_in((args, kwargs)))
            refused = empty and name not in _NEED_NO_VALUES and _comes_from_the_script()
            result = None if refused and name == "data" else function(*args, **kwargs or {})
        if refused and (name in ("data", "__setitem__") or "foreach" in name or tensors_in(result)):
            raise ShardwrightError(
                f"under ZeRO-3 a parameter is empty outside the model's forward, so `{name}` cannot use its values.",
                "Use sw.state_dict() and model.load_state_dict(), sw.EMA, or engine='fsdp'.",
            )
        return result


def _comes_from_the_script() -> bool:
    """Whether the operator's caller, past torch's own frames, is neither DeepSpeed nor shardwright."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(("torch.", __name__)):
        frame = frame.f_back
    return not (frame and frame.f_globals.get("__name__", "").startswith(("deepspeed.", "shardwright.")))


@torch.compiler.disable
def set_guard(params: Iterable[torch.Tensor], on: bool) -> None:
    """Turns the refusal on or off. It is off from a forward pass to the step, where it would slow every operator."""
    before, after = (nn.Parameter, _Released) if on else (_Released, nn.Parameter)
    for param in params:
        if type(param) is before:
            param.__class__ = after
