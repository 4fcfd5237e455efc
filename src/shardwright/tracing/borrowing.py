"""Lends a model's own module objects to a trace, so that closures and bound methods still lead to the right ones.

Each module gets a copy of its attributes, with ghosts for its tensors, and afterwards its own attributes back.
"""

import copy
import itertools
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from shardwright._compat.dispatch import mark_as_parameter
from shardwright.nested import map_tensors
from shardwright.planning.dtypes import is_always_autocast
from shardwright.planning.plan import ModelPlan
from shardwright.planning.tensor_info import TensorInfo
from shardwright.planning.walk import is_foreign
from shardwright.tracing.ghosts import LARGEST_VALUE, Allocation, Ghost, Layout, ghost_of

_STATEFUL = (random.Random, numpy.random.Generator, numpy.random.RandomState, numpy.ndarray, itertools.count)


def ghosts_for(model: ModelPlan, device: torch.device, parts: int) -> dict[TensorInfo, Ghost]:
    """Returns each of the model's tensors as it will be once it is gathered. A split one has that many `parts`."""
    ghosts = {}
    for info in model.tensors:
        if info.kind != "parameter":
            ghosts[info] = ghost_of(info.tensor, info.dtype, device)
            continue
        shape = info.split.part_shape(info.shape, parts) if info.split else info.shape
        ghost = ghosts[info] = Ghost.make(Layout.dense(shape, info.dtype, device), Allocation())
        ghost.allocation.is_narrowable = is_always_autocast(info, model.compute)
        ghost.requires_grad_(info.trains)
        mark_as_parameter(ghost)
    return ghosts


@contextmanager
def borrowed(model: ModelPlan, ghosts: dict[int, Ghost], device: torch.device) -> Iterator[None]:
    """`ghosts` are by the id of the tensor that each stands for."""
    own = {module: vars(module) for module in model.survey.modules.values()}
    lender = _Lender(ghosts)
    try:
        for module, attributes in own.items():
            lent = {name: lender.copy(value) for name, value in attributes.items()}
            if isinstance(lent.get("device"), (torch.device, str)):
                lent["device"] = device
            object.__setattr__(module, "__dict__", lent)
        yield
    finally:
        for module, attributes in own.items():
            object.__setattr__(module, "__dict__", attributes)
        lender.restore()


class _Lender:
    """Copies the containers and plain objects that a forward may change. Modules and functions stay themselves."""

    def __init__(self, ghosts: dict[int, Ghost]) -> None:
        self.copies: dict[int, Any] = dict(ghosts)
        self.contents: list[tuple[Any, Any]] = []  # each original container, and what it held

    def copy(self, value: Any) -> Any:
        kind = type(value)
        if kind in (dict, OrderedDict, list, set) and not value:
            self.contents.append((value, ()))
            return kind()
        if id(value) in self.copies:
            return self.copies[id(value)]
        if isinstance(value, _STATEFUL) and getattr(value, "nbytes", 0) <= LARGEST_VALUE:
            with suppress(TypeError, NotImplementedError):  # a system's source of randomness has no state to copy
                self.copies[id(value)] = copy.deepcopy(value)
            return self.copies.get(id(value), value)
        if is_foreign(kind) or isinstance(value, (torch.Tensor, nn.Module)):
            return value
        if kind is tuple:
            return tuple(map(self.copy, value))
        if kind in (dict, OrderedDict, defaultdict, Counter, list, deque, set):
            self.contents.append((value, copy.copy(value)))
            twin = self.copies[id(value)] = copy.copy(value)
            if kind is not set:
                for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                    twin[key] = self.copy(item)
            return twin
        is_plain = kind.__new__ is object.__new__ and not any(hasattr(kind, name) for name in ("__del__", "__slots__"))
        if callable(value) or not is_plain or kind is object:
            return value
        twin = self.copies[id(value)] = object.__new__(kind)
        vars(twin).update({name: self.copy(item) for name, item in vars(value).items()})
        return twin

    def restore(self) -> None:
        """A closure still reaches the originals, as does the handle by which a hook removes itself."""
        for container, contents in self.contents:
            if len(container) != len(contents):
                container.clear()
                (container.extend if isinstance(container, (list, deque)) else container.update)(contents)


class Substitution(TorchFunctionMode):
    """Replaces the tensors that the forward reaches by other ways than attributes, as through a closure."""

    def __init__(self, ghosts: dict[int, Ghost]) -> None:
        super().__init__()
        self.ghosts = ghosts

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_tensors((args, kwargs or {}), lambda tensor: self.ghosts.get(id(tensor), tensor))
        return function(*args, **kwargs)
