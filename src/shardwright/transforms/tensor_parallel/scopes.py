"""Lets modules read other values from their attributes during one module's call, such as a rank's number of heads.

It changes only their classes, and adds attributes. So `unsharded`, which takes both away, finds them as they were.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial, wraps
from typing import Any

from torch import nn

from shardwright._compat.autograd import in_backward
from shardwright._compat.modules import parameter_table
from shardwright.planning.splits.local import look_alike


class Scope:
    """The calls of one module. Its class's `forward` is wrapped, so that a recomputed call is one too."""

    def __init__(self, owner: nn.Module, undo: ExitStack) -> None:
        self.is_running = False
        if "_shardwright_scopes" not in vars(owner):
            _change_class(owner, _scoped_class(type(owner)), undo)  # type: ignore[arg-type]
        _put(owner, "_shardwright_scopes", (*vars(owner).get("_shardwright_scopes", ()), self), undo)

    def run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.is_running = True
        try:
            return forward(*args, **kwargs)
        finally:
            self.is_running = False

    @property
    def applies(self) -> bool:
        """The backward pass may recompute a part of the call by itself."""
        return self.is_running or in_backward()

    def show(self, module: nn.Module, name: str, change: Callable[[Any], Any], undo: ExitStack) -> None:
        """Passes the module's attribute or parameter through `change` when it is read in the scope."""
        _put(module, "_shardwright_views", {**vars(module).get("_shardwright_views", {}), name: (self, change)}, undo)
        kind: type = type(module)
        _change_class(module, _viewing_class(kind, name, name in parameter_table(module)), undo)


@cache
def _scoped_class(kind: type[nn.Module]) -> type[nn.Module]:
    inner = kind.forward

    @wraps(inner)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = inner
        for scope in self._shardwright_scopes:
            call = partial(scope.run, call)
        return call(self, *args, **kwargs)

    return look_alike(kind, {"forward": forward})


@cache
def _viewing_class(kind: type[nn.Module], name: str, is_parameter: bool) -> type[nn.Module]:
    def read(self: Any) -> Any:
        value = self.__getattr__(name) if is_parameter else self.__dict__[name]
        scope, change = self._shardwright_views[name]
        return change(value) if scope.applies else value

    def write(self: nn.Module, value: Any) -> None:
        vars(self)[name] = value

    return look_alike(kind, {name: property(read, write)})


def _change_class(module: nn.Module, kind: type[nn.Module], undo: ExitStack) -> None:
    undo.callback(setattr, module, "__class__", type(module))
    module.__class__ = kind


def _put(module: nn.Module, name: str, value: Any, undo: ExitStack) -> None:
    undo.callback(vars(module).pop, name, None)
    vars(module)[name] = value
