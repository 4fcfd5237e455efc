"""Makes an optimizer's twin: one that steps other tensors in the same way, and shares nothing that a step changes.

Most twins are copies. An optimizer may also own a *handle*, which is state outside Python, such as the C++ object
behind DeepSpeed's CPU Adam. A copy would step the same handle and then free it, so that twin is constructed anew.
"""

import copy
import inspect
import io
import logging
import random
import threading
import weakref
from collections import OrderedDict, defaultdict, deque
from enum import Enum
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwright._compat.optimizers import is_hook_table
from shardwright.subclassing import own_class

# What an optimizer refers to without owning it, or never changes.
_SHARED = (
    *(type(None), bool, int, float, str, bytes, Enum, type, ModuleType, FunctionType, BuiltinFunctionType, weakref.ref),
    *(io.IOBase, logging.Logger, type(threading.Lock()), type(threading.RLock())),
    *(nn.Module, nn.Parameter, torch.dtype, torch.device, torch.Stream, torch.Event, torch.distributed.ProcessGroup),
)
_REPLACED = ("step", "state", "param_groups", "_stepper", "_shardwright_window")
_LARGEST_COPY = 1 << 16  # elements; a larger tensor belongs to the real weights, which the twin does not step


class _HasHandle(Exception):
    """Raised where copying meets an object that must not exist twice."""


def twin_of(optimizer: Optimizer, group: dict[str, Any], params: list[nn.Parameter]) -> Optimizer:
    """An optimizer without hooks or state, whose one group has the settings of `group` and holds `params`."""
    kind = own_class(optimizer)
    settings = {name: value for name, value in group.items() if name not in ("params", "param_names")}
    try:
        twin = _copied(kind, optimizer)
    except _HasHandle:
        twin = _constructed(kind, optimizer, settings, params)
    copier = _Copier(optimizer, twin)
    for name, value in settings.items():
        if isinstance(value, (torch.Tensor, list, dict, set)):
            settings[name] = copier.copy(value)
    twin.state, twin.param_groups = defaultdict(dict), [{**settings, "params": params}]
    return twin


def has_handle(optimizer: Optimizer) -> bool:
    """Whether the optimizer owns something that a copy of it would share."""
    try:
        _copied(own_class(optimizer), optimizer)
    except _HasHandle:
        return True
    return False


def _has_finalizer(thing: object) -> bool:
    if hasattr(type(thing), "__del__"):
        return True
    references = (reference for reference in weakref.getweakrefs(thing) if type(reference) is weakref.ref)
    return any(isinstance(reference.__callback__, weakref.finalize) for reference in references)


def _copied(kind: type[Optimizer], optimizer: Optimizer) -> Optimizer:
    if _has_finalizer(optimizer):
        raise _HasHandle
    twin = object.__new__(kind)
    copier = _Copier(optimizer, twin)
    for name, value in vars(optimizer).items():
        if is_hook_table(name):
            vars(twin)[name] = OrderedDict()
        elif name not in _REPLACED:
            vars(twin)[name] = copier.copy(value)
    return twin


class _Copier:
    """Copies containers, small tensors, random generators and the helper objects of the optimizer's own package."""

    def __init__(self, optimizer: Optimizer, twin: Optimizer) -> None:
        self.copies: dict[int, object] = {id(optimizer): twin}
        self.packages = {_package(kind) for kind in type(twin).__mro__} - {"torch", "builtins"}

    def copy(self, value: Any) -> Any:
        if id(value) in self.copies:
            return self.copies[id(value)]
        if isinstance(value, _SHARED) or _package(type(value)) == "shardwright":
            return value
        if isinstance(value, torch.Tensor):
            return value.detach().clone() if value.numel() <= _LARGEST_COPY else value
        if isinstance(value, MethodType):
            return MethodType(value.__func__, self.copy(value.__self__))
        if type(value) is tuple:
            return tuple(map(self.copy, value))
        if _has_finalizer(value):
            raise _HasHandle
        is_container = isinstance(value, (dict, list, set, deque, tuple))
        # An extension type, such as a random generator, keeps its state where only a deep copy reaches.
        is_opaque = not is_container and (not hasattr(value, "__dict__") or isinstance(value, random.Random))
        try:
            twin = self.copies[id(value)] = copy.deepcopy(value) if is_opaque else copy.copy(value)
        except Exception as error:
            raise _HasHandle from error
        if twin is not value:
            self.copy_members(twin)
        return twin

    def copy_members(self, twin: Any) -> None:
        if isinstance(twin, (dict, list, deque)):
            for key, member in list(twin.items() if isinstance(twin, dict) else enumerate(twin)):
                if (copied := self.copy(member)) is not member:
                    twin[key] = copied
        elif hasattr(twin, "__dict__") and _package(type(twin)) in self.packages:
            vars(twin).update({name: self.copy(member) for name, member in vars(twin).items()})


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _constructed(
    kind: type[Optimizer], optimizer: Optimizer, settings: dict[str, Any], params: list[nn.Parameter]
) -> Optimizer:
    """A new optimizer with a handle of its own, from the settings that the given one shows."""
    hyperparameters, attributes = {**optimizer.defaults, **settings}, vars(optimizer)
    _, *accepted = inspect.signature(kind).parameters.values()
    arguments = {}
    for parameter in accepted:
        name, default = parameter.name, parameter.default
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if name in hyperparameters:
            arguments[name] = hyperparameters[name]
        elif name in attributes and _is_setting(attributes[name], default):
            arguments[name] = attributes[name]
        elif name in attributes or default is parameter.empty:
            raise TypeError(
                f"it has a finalizer or native state, so it cannot be copied, and to build another, "
                f"{name!r} must be among its defaults"
            )
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted):  # for a base class
        arguments = {name: hyperparameters[name] for name in _base_arguments(kind) & hyperparameters.keys()} | arguments
    twin = kind(params, **arguments)
    # An attribute may have another name than its argument. A handle is never a flag or a float.
    vars(twin).update({name: value for name, value in attributes.items() if type(value) in (bool, float)})
    return twin


def _is_setting(value: object, default: object) -> bool:
    """Whether the constructor's argument can be given again, which a handle that the script passed in cannot."""
    if value is default or isinstance(value, (bool, float, type(None), FunctionType, torch.distributed.ProcessGroup)):
        return True
    return isinstance(value, (int, str, tuple, Enum, torch.dtype)) and isinstance(default, (type(value), float))


def _base_arguments(kind: type) -> set[str]:
    bases = [base for base in kind.__mro__[1:] if issubclass(base, Optimizer) and base is not Optimizer]
    return {name for base in bases[:1] for name in inspect.signature(base).parameters}
