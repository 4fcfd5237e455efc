"""What the `__torch_function__` of a tensor subclass needs from torch."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from shardwright._compat.probes import require

# Inside this context, operators treat a subclass as a plain tensor.
subclasses_disabled: Callable[[], AbstractContextManager[None]] = torch._C.DisableTorchFunctionSubclass

GRAD_ATTRIBUTES = ("grad", "_grad")  # the names that a use of `.grad` arrives under


def reads_attribute(function: object) -> bool:
    """Whether the function that `__torch_function__` was given reads an attribute, such as `.shape`."""
    return getattr(function, "__name__", "") == "__get__"


def name_of(function: Any) -> str:
    """Returns the name of the operator, or of the attribute that the function reads or assigns."""
    name = getattr(function, "__name__", "")  # a script may pass a callable object
    return function.__self__.__name__ if name in ("__get__", "__set__", "__delete__") else name


def check() -> None:
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            seen.append((name_of(function), reads_attribute(function)))
            with subclasses_disabled():
                return function(*args)

    tensor = torch.empty(0, device="meta").as_subclass(Watched)
    require(type(tensor.neg()) is type(tensor.data) is torch.Tensor, "subclasses can be disabled")
    require(seen == [("neg", False), ("data", True)], "a subclass is told of operators and attributes by name")
    tensor.grad = tensor.grad
    require(len(seen) == 4 and all(name in GRAD_ATTRIBUTES for name, _ in seen[2:]), "`.grad` has these names")
