"""Runs a function when a module has been imported, without importing it.

A script may set variables that torch and transformers read on import, so the script has to be the one to import them.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

Action = Callable[[ModuleType], object]


def after_import(name: str, action: Action) -> None:
    """Calls `action(module)` once the module's code has run, and before its importer goes on; or now, if it has."""
    if module := sys.modules.get(name):
        action(module)
        return
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _finder.actions.setdefault(name, []).append(action)


class _Finder:
    """Leaves the finding to the other finders, and wraps the loader that they choose."""

    def __init__(self) -> None:
        self.actions: dict[str, list[Action]] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.actions:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                if spec.loader:
                    spec.loader = _ThenAct(spec, spec.loader, self.actions[name])
                return spec
        return None


class _ThenAct(Loader):
    def __init__(self, spec: ModuleSpec, loader: Loader, actions: list[Action]) -> None:
        self.spec, self.loader, self.actions = spec, loader, actions

    def __getattr__(self, name: str) -> object:
        """`importlib.util.find_spec` hands this out without importing, to callers that may ask it for the source."""
        return getattr(self.loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self.loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self.spec.loader = self.loader
        self.loader.exec_module(module)
        for action in self.actions:
            action(module)


_finder = _Finder()
