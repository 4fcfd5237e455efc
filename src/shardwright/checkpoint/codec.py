"""Python values as JSON and back, without pickle. Reading calls no constructor and imports nothing."""

import argparse
import base64
import math
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from enum import Enum
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

import numpy
import torch

from shardwright.errors import ShardwrightError
from shardwright.log import dtype_text
from shardwright.subclassing import own_class

_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_TAGS = {kind: tag for tag, kind in {**_COLLECTIONS, **_MAPPINGS}.items()}
_ALLOW = "If you trust the class, allow it with torch.serialization.add_safe_globals([...]), for save() and load()."


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not a dtype")
    return dtype


def package_of(thing: Any) -> str:
    """Returns the package whose classes the object's state may hold."""
    top = own_class(thing).__module__.partition(".")[0]
    if top == "torch":
        return "torch.optim"
    return "" if top in sys.stdlib_module_names - {"__main__"} else top


def _name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def find_class(name: str, package: str) -> Any:
    allowed = [item[0] if isinstance(item, tuple) else item for item in torch.serialization.get_safe_globals()]
    for kind in (SimpleNamespace, argparse.Namespace, *allowed):
        if isinstance(kind, type) and _name(kind) == name:
            return kind
    module, _, qualified = name.partition(":")
    found: Any = sys.modules.get(module) if package and f"{module}.".startswith(f"{package}.") else None
    for part in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    # The name must be its own, not that of an import; and a finalizer would run on what the file says.
    return found if isinstance(found, type) and _name(found) == name and not hasattr(found, "__del__") else None


def _blank(kind: type) -> Any:
    return SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)


def encode(value: Any, where: str, tensor: Callable[[torch.Tensor, str], Any], package: str = "") -> Any:
    """Returns the value as JSON, or refuses what `decode` could not rebuild. `tensor` stores one and names it."""

    def visit(value: Any, where: str, above: tuple[int, ...]) -> Any:
        kind = type(value)
        if kind in (type(None), bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if id(value) in above:
            raise ShardwrightError(f"{where} contains itself, and cannot be saved.", "Save it without the cycle.")

        def inner(item: Any, step: str) -> Any:
            return visit(item, where + step, (*above, id(value)))

        if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta:
            return {"tensor": tensor(value, where)}
        if isinstance(value, torch.Tensor) and value.is_sparse:
            value = value.coalesce()
            return {"sparse": inner([value.indices(), value.values(), value.shape], ".sparse")}
        if kind is list or kind is deque or _TAGS.get(kind) in _COLLECTIONS:
            items = [inner(item, f"[{index}]") for index, item in enumerate(value)]
            if kind is deque:
                return {"deque": [items, value.maxlen]}
            return items if kind is list else {_TAGS[kind]: items}
        if kind in _TAGS or (kind is defaultdict and value.default_factory in _FACTORIES.values()):
            pairs = [[inner(key, f".key{i}"), inner(item, f"[{key!r}]")] for i, (key, item) in enumerate(value.items())]
            return {_TAGS[kind]: pairs} if kind in _TAGS else {"default": [value.default_factory.__name__, pairs]}
        if (simple := _encode_simple(value)) is not None:
            return simple
        if find_class(_name(kind), package) is kind:
            if isinstance(value, Enum):
                return {"member": [_name(kind), value.name]}
            if isinstance(value, tuple):
                return {"record": [_name(kind), inner(list(value), "")]}
            if (attributes := _attributes(value)) is not None:
                return {"object": [_name(kind), {name: inner(item, f".{name}") for name, item in attributes.items()}]}
        raise ShardwrightError(
            f"{where} is a {kind.__name__}, which load() could not rebuild without running code.",
            "Store numbers, text, tensors, lists and dicts instead.",
            "" if callable(value) else _ALLOW,
        )

    return visit(value, where, ())


def _encode_simple(value: Any) -> Any:
    if isinstance(value, (numpy.ndarray, numpy.generic)) and value.dtype.kind in "biufcSU":
        return {"numpy": [value.dtype.str, value.shape, _text(value.tobytes()), isinstance(value, numpy.generic)]}
    if type(value) in (float, complex):
        return {type(value).__name__: repr(value)}
    if type(value) is bytes:
        return {"bytes": _text(value)}
    if type(value) is range:
        return {"range": [value.start, value.stop, value.step]}
    if isinstance(value, (torch.dtype, torch.device)):
        return {type(value).__name__: dtype_text(value)}
    return {"path": str(value)} if isinstance(value, PurePath) else None


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _attributes(value: Any) -> dict[str, Any] | None:
    try:
        _blank(type(value))
    except TypeError:  # it keeps its data in C
        return None
    slots = [name for kind in type(value).__mro__ for name, slot in vars(kind).items() if _is_slot(kind, slot)]
    return {**getattr(value, "__dict__", {}), **{name: getattr(value, name) for name in slots if hasattr(value, name)}}


def _is_slot(kind: type, attribute: Any) -> bool:
    return "__slots__" in vars(kind) and type(attribute).__name__ == "member_descriptor"


def decode(tree: Any, tensor: Callable[[Any], torch.Tensor], package: str = "") -> Any:
    def visit(tree: Any) -> Any:
        if isinstance(tree, list):
            return [visit(item) for item in tree]
        if not isinstance(tree, dict):
            return tree
        ((tag, body),) = tree.items()
        if tag in _SIMPLE:
            return _SIMPLE[tag](body)
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](visit(body))
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](dict(visit(body)))
        if tag == "tensor":
            return tensor(body)
        if tag == "sparse":
            return torch.sparse_coo_tensor(*visit(body), check_invariants=True)
        if tag == "deque":
            return deque(*visit(body))
        if tag == "default":
            return defaultdict(_FACTORIES[body[0]], visit(body[1]))
        kind = find_class(body[0], package)
        if kind is None:
            raise ShardwrightError(f"the checkpoint holds a {body[0]}, which is not rebuilt unasked.", _ALLOW)
        if tag == "member":
            return kind.__members__[body[1]]
        if tag == "record":
            return tuple.__new__(kind, visit(body[1]))
        thing = _blank(kind)
        slots = {name: slot for base in kind.__mro__ for name, slot in vars(base).items() if _is_slot(base, slot)}
        for name, item in body[1].items():  # past any property or `__setattr__`
            if name in slots:
                slots[name].__set__(thing, visit(item))
            else:
                vars(thing)[name] = visit(item)
        return thing

    return visit(tree)


def _decode_numpy(body: Any) -> Any:
    dtype, shape, data, scalar = body
    array = numpy.frombuffer(base64.b64decode(data), dtype).reshape(shape).copy()
    return array[()] if scalar else array


_SIMPLE: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "complex": complex,
    "bytes": base64.b64decode,
    "range": lambda body: range(*body),
    "dtype": dtype_named,
    "device": torch.device,
    "path": Path,
    "numpy": _decode_numpy,
}
