"""Tensors that once were a weight, and that the script may still hold. Their uses go to the sharded parameter.

- The parameter from before `prepare`, as in `params = list(model.parameters())`. Its values are out of date.
- FSDP's gathered parameter while it is *freed*, as a forward hook may have kept it. Reading it would end the process.
"""

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from shardwright._compat import operators
from shardwright._compat.bypasses import apply_functions_through
from shardwright._compat.subclasses import name_of, subclasses_disabled
from shardwright.engines.base import param_info_of
from shardwright.nested import map_tensors, tensors_in

_NEED_NO_VALUES = operators.METADATA | {"data_ptr", "__get__", "__set__", "__delete__"}

_own_classes: dict[type, type[torch.Tensor]] = {}  # by the class that has taken its place


def mark_replaced(param: torch.Tensor) -> None:
    param.__class__ = _former_class(type(param), is_freed=False)


def mark_freed(param: torch.Tensor) -> None:
    if type(param) not in _own_classes:
        param.__class__ = _former_class(type(param), is_freed=True)


def unmark(param: torch.Tensor) -> None:
    param.__class__ = _own_classes.get(type(param), type(param))


def _successor(tensor: torch.Tensor) -> torch.Tensor:
    if type(tensor) not in _own_classes:
        return tensor
    if (info := param_info_of(tensor)) is not None:
        return info.tensor
    unmark(tensor)  # its model is gone
    return tensor


@torch.compiler.disable
def _on_successors(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if not any(type(each) in _own_classes for each in tensors_in((args, kwargs))):  # it is in an unknown container
        with subclasses_disabled():
            return function(*args, **kwargs)
    args, kwargs = map_tensors((args, kwargs), _successor)
    return function(*args, **kwargs)


def _use_replaced(_cls: type, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
    return _on_successors(function, args, kwargs or {})


def _use_freed(_cls: type, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """FSDP goes on using what needs no values, such as its `.grad`."""
    if getattr(function, "__name__", "") in _NEED_NO_VALUES and name_of(function) not in operators.COMPUTED_ATTRIBUTES:
        with subclasses_disabled():
            return function(*args, **kwargs or {})
    return _on_successors(function, args, kwargs or {})


@functools.cache
def _former_class(kind: type[torch.Tensor], is_freed: bool) -> type[torch.Tensor]:
    """A tensor's class can be changed only to one of its own layout, so each kind gets a subclass."""
    members = {
        "__slots__": (),
        "__torch_function__": classmethod(_use_freed if is_freed else _use_replaced),
        "__deepcopy__": lambda self, memo: copy.deepcopy(_successor(self), memo),
        "__reduce_ex__": lambda self, _protocol: (operator.getitem, ([_successor(self)], 0)),
        "__repr__": lambda self: repr(_successor(self)),
        "data": property(lambda self: _successor(self).data, lambda self, new: setattr(_successor(self), "data", new)),
    }
    make: Any = type(kind)
    former = make(kind.__name__, (kind,), members)
    _own_classes[former] = kind
    apply_functions_through(former, _on_successors)
    return former
