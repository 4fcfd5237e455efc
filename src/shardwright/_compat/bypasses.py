"""Two uses of a tensor that its `__torch_function__` is not told of. Each is watched for the process, once asked for.

- A custom autograd Function is given its arguments as they are, and may pass them to a kernel or to `torch.func`.
- `other.data = tensor` gives `other` the tensor's memory. A DTensor has none, so the next use would end the process.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from shardwright._compat.probes import require
from shardwright._compat.subclasses import subclasses_disabled

Applier = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

_ENGINES = ("deepspeed.", "torch.distributed.", "shardwright.")  # whose Functions expect their own tensors
_ABOVE_AUTOGRAD = "PythonTLSSnapshot"  # a dispatch key that only tensors with a `__torch_dispatch__` have

_appliers: dict[type, Applier] = {}
_assignment_checks: dict[type, Callable[[Any], None]] = {}


def apply_functions_through(kind: type, applier: Applier) -> None:
    """Has `applier(apply, args, kwargs)` run each custom Function that is given a tensor of exactly this class."""
    _appliers[kind] = applier
    _wrap_apply()


@functools.cache
def _wrap_apply() -> None:
    stock = vars(torch.autograd.Function)["apply"]  # a class method, in Python or from torch 2.14 on in C++

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        for value in args:
            if type(value) in _appliers and not cls.__module__.startswith(_ENGINES):
                return _appliers[type(value)](functools.partial(apply, cls), args, kwargs)
        return stock.__get__(None, cls)(*args, **kwargs)

    torch.autograd.Function.apply = classmethod(apply)  # type: ignore[method-assign, assignment]


def before_assignment_to_data(kind: type, check: Callable[[Any], None]) -> None:
    """Shows `check` each tensor of exactly this class that is about to become a plain tensor's `.data`."""
    _assignment_checks[kind] = check
    _watch_assignments()


@functools.cache
def _watch_assignments() -> torch.library.Library:
    """Assigning asks an operator whether the two tensors are compatible. The result holds the registration."""
    key = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, _ABOVE_AUTOGRAD))

    def is_compatible(target: torch.Tensor, value: torch.Tensor) -> bool:
        if type(value) in _assignment_checks and type(target) in (torch.Tensor, torch.nn.Parameter):
            _assignment_checks[type(value)](value)
        with torch._C._ExcludeDispatchKeyGuard(key), subclasses_disabled():
            return torch._has_compatible_shallow_copy_type(target, value)

    library = torch.library.Library("aten", "IMPL")
    library.impl("_has_compatible_shallow_copy_type", is_compatible, _ABOVE_AUTOGRAD)
    return library


def check() -> None:
    require("apply" in vars(torch.autograd.Function), "custom Functions inherit `apply` from one class")
    require(hasattr(torch._C.DispatchKey, _ABOVE_AUTOGRAD), "subclasses pass a dispatch key above autograd")
    require(hasattr(torch.ops.aten, "_has_compatible_shallow_copy_type"), "assigning `.data` asks an operator")
