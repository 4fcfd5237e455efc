"""Finds the modules and tensors that an object holds, however deeply."""

import contextlib
import functools
import logging
import sys
import types
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any

import torch
from torch import nn
from torch.utils import data

from shardwright.paths import join

Held = torch.Tensor | nn.Module

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.Size})
_SEQUENCES = (list, tuple, deque, UserList)
_FOREIGN = (
    *(type, types.ModuleType, Enum, logging.Logger),
    *(data.Dataset, data.DataLoader, data.Sampler, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler),
)
_FOREIGN_NAMES = ("Trainer", "Tokenizer", "TokenizerBase", "Dataset", "DataModule", "Accelerator", "Fabric")
_FOREIGN_PACKAGES = frozenset({"shardwright", "accelerate", "deepspeed", "fairscale", "datasets", "numpy", "pandas"})


def walk(
    value: Any, path: str, seen: set[int], skip: Callable[[str, Any], bool] = lambda *_: False
) -> Iterator[tuple[str, Held]]:
    """Yields each module and tensor in the value, with its path. Modules are not entered, nor is anything twice."""
    stack = [(path, value)]
    while stack:
        path, value = stack.pop()
        if isinstance(value, (torch.Tensor, nn.Module)):
            yield path, value
        elif id(value) not in seen and not is_foreign(type(value)) and not skip(path, value):
            seen.add(id(value))
            stack += [(join(path, name), item) for name, item in _members(value)][::-1]


def _judge(kind: type) -> bool:
    """Whether it is something that a model may point at but is never made of: data, tools, the training loop."""
    if kind in _ATOMS or issubclass(kind, _FOREIGN):
        return True
    return any(
        base.__name__.endswith(_FOREIGN_NAMES)
        or str(base.__module__).partition(".")[0] in _FOREIGN_PACKAGES
        or str(base.__module__).startswith("torch.distributed.")
        for base in kind.__mro__
    )


is_foreign: Callable[[type], bool] = functools.lru_cache(maxsize=4096)(_judge)


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (dict, UserDict, types.MappingProxyType)):
        if not _all_atoms(value.values()):
            for index, (key, item) in enumerate(value.items()):
                yield f"[{key!r}]" if isinstance(key, (str, int)) else f"[{index}]", item
    elif isinstance(value, (*_SEQUENCES, set, frozenset)):
        if not _all_atoms(value):
            # A set's order differs from process to process.
            items = value if isinstance(value, _SEQUENCES) else sorted(value, key=_description)
            fields = getattr(type(value), "_fields", None)
            for index, item in enumerate(items):
                if type(item) not in _ATOMS:
                    yield fields[index] if fields else f"[{index}]", item
    elif isinstance(value, (types.MethodType, types.BuiltinMethodType)):
        yield "__self__", value.__self__
        return
    elif isinstance(value, functools.partial):
        yield from (("func", value.func), ("args", value.args), ("keywords", value.keywords))
    elif isinstance(value, types.FunctionType):
        yield from _captured(value)
        return
    if type(value) not in (dict, list, tuple) and not isinstance(value, (UserDict, UserList)):
        yield from _attributes(value)


def _all_atoms(items: Any) -> bool:
    return all(map(is_foreign, set(map(type, items))))


def _description(item: Any) -> str:
    if isinstance(item, nn.Module):
        return repr(item)
    return f"{item.shape} {item.dtype}" if isinstance(item, torch.Tensor) else type(item).__name__


def _captured(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    package = str(function.__module__).partition(".")[0]
    if package in _FOREIGN_PACKAGES or package in sys.stdlib_module_names - {"__main__"}:
        return
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    yield "__defaults__", function.__defaults__


def _attributes(value: Any) -> Iterator[tuple[str, Any]]:
    """Yields the instance's attributes, without running a property or `__getattr__` of the user's."""
    with contextlib.suppress(AttributeError):
        yield from ((str(name), item) for name, item in object.__getattribute__(value, "__dict__").items())
    for kind in type(value).__mro__:
        if "__slots__" not in vars(kind):
            continue
        for name, slot in vars(kind).items():
            if isinstance(slot, types.MemberDescriptorType):
                try:
                    yield name, slot.__get__(value)
                except AttributeError:
                    continue
