"""Makes a parameter that the engine runs stand for its whole one.

A model may keep a weight in a list too, and a script may have listed `parameters()` earlier. Those references still
lead to the engine's tensor, whose uses go to the whole parameter meanwhile. Its `.grad` stays that of training.
"""

import copy
import functools
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from shardwright._compat.subclasses import GRAD_ATTRIBUTES, name_of, subclasses_disabled
from shardwright.nested import map_tensors

_targets: dict[int, torch.Tensor] = {}  # by the id of the redirected tensor


@contextmanager
def redirected(tensor: torch.Tensor, whole: torch.Tensor) -> Iterator[None]:
    kind = type(tensor)
    _targets[id(tensor)], tensor.__class__ = whole, _redirecting(kind)
    try:
        yield
    finally:
        tensor.__class__ = kind
        del _targets[id(tensor)]


def target_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the whole parameter that the tensor stands for, or else the tensor."""
    return _targets.get(id(tensor), tensor)


def _on_targets(_cls: type, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
    if function is torch.autograd.grad or name_of(function) not in GRAD_ATTRIBUTES:
        given = args, kwargs or {}
        changed = map_tensors(given, target_of)
        if changed is not given:
            return function(*changed[0], **changed[1])
    with subclasses_disabled():
        return function(*args, **kwargs or {})


@functools.cache
def _redirecting(kind: type[torch.Tensor]) -> type[torch.Tensor]:
    """A tensor's class can be changed only to one of its own layout, so each kind gets a subclass."""
    members = {
        "__slots__": (),
        "__torch_function__": classmethod(_on_targets),
        "__deepcopy__": lambda self, memo: copy.deepcopy(target_of(self), memo),
        "__reduce_ex__": lambda self, _protocol: (operator.getitem, ([target_of(self)], 0)),
        "__repr__": lambda self: repr(target_of(self)),
        "data": property(lambda self: target_of(self).data, lambda self, new: setattr(target_of(self), "data", new)),
    }
    make: Any = type(kind)
    return make(kind.__name__, (kind,), members)
