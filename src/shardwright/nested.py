"""Tensors inside batches, outputs and optimizer state."""

import copy
import dataclasses
import sys
from collections import UserDict
from collections.abc import Callable, Mapping
from enum import Enum
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_OPAQUE = (type, ModuleType, FunctionType, Enum, torch.nn.Module, torch.optim.Optimizer)


def map_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor], objects: bool = False) -> Any:
    """The value with each tensor changed. Containers keep their type, and are copied only if they must be.

    Records (dataclasses, namespaces) are always entered. With `objects`, so is any plain object.
    """
    return _map(value, change, objects, ())


def _map(value: Any, change: Callable[[torch.Tensor], torch.Tensor], objects: bool, above: tuple[int, ...]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) in _ATOMS or id(value) in above:
        return value
    above = (*above, id(value))
    if isinstance(value, PackedSequence):  # its batch sizes must stay on the host
        data, _, *orders = value
        return PackedSequence(change(data), value.batch_sizes, *(o if o is None else change(o) for o in orders))
    if isinstance(value, (list, tuple)):
        items = [_map(item, change, objects, above) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return rebuild_sequence(value, items)
    is_mapping = isinstance(value, Mapping)
    fields = value if is_mapping else _fields(value, objects)
    changed = {key: new for key, old in fields.items() if (new := _map(old, change, objects, above)) is not old}
    if not changed:
        return value
    if is_mapping:
        return rebuild_mapping(value, changed)
    twin = copy.copy(value)
    for name, item in changed.items():
        object.__setattr__(twin, name, item)
    return twin


def _fields(value: Any, objects: bool) -> Mapping[str, Any]:
    if isinstance(value, _OPAQUE):
        return {}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return getattr(value, "__dict__", {}) if objects or isinstance(value, SimpleNamespace) else {}


def rebuild_sequence(like: Any, items: list[Any]) -> Any:
    if isinstance(like, list):
        twin = copy.copy(like)
        twin[:] = items
        return twin
    return type(like)(*items) if hasattr(like, "_fields") else type(like)(items)


def rebuild_mapping(like: Any, changed: Mapping[Any, Any]) -> Any:
    if not isinstance(like, (dict, UserDict)):
        return type(like)({**like, **changed})
    twin = copy.copy(like)
    for key, item in changed.items():
        twin[key] = item
    return twin


def tensors_in(value: Any, objects: bool = False) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(value, note, objects)
    return found


def to_device(value: Any, device: torch.device, private: bool = False) -> Any:
    """The value with its tensors on the device, each moved by `move`."""
    return map_tensors(value, lambda tensor: move(tensor, device, private), objects=True)


def move(tensor: torch.Tensor, device: torch.device, private: bool = False) -> torch.Tensor:
    """The tensor on the device. A copy from the host does not wait for the device.

    The device reads pinned memory later, when the script may have refilled it. So that is first copied on the host,
    unless it is `private`, which says that nothing else can write to it.
    """
    if tensor.device == device:
        return tensor
    if tensor.is_cpu and not private and tensor.layout == torch.strided and tensor.is_pinned():
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return tensor.to(device, non_blocking=tensor.is_cpu)


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Returns what this rank holds of a tensor, outside autograd: a DTensor's shard, or the tensor itself."""
    if is_dtensor(tensor):
        with torch.no_grad():
            tensor = tensor.to_local()  # type: ignore[attr-defined]
    return tensor.detach()


def is_dtensor(tensor: torch.Tensor) -> bool:
    """Tells a DTensor without importing its class, which takes half a second."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def raw_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's bytes in order, as a view if it is contiguous."""
    flat = tensor.detach().as_subclass(torch.Tensor).contiguous().view(-1)
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)
