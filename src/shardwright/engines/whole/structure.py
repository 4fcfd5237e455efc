"""Lets all ranks follow what rank 0 has done to a model's modules, as when it merges adapters and takes them out.

Modules are named by their number in the order in which they were found, which is the same on all ranks.
"""

import copy
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from shardwright._compat.modules import child_table, parameter_table
from shardwright.paths import display_path

_SCALARS = (bool, int, float, str, type(None))
Attribute = tuple[int, str]  # a module's number, and a name in it


@dataclass
class Rearrangement:
    """What one rank has changed. A child is the number of a known module, a description of a new one, or None."""

    children: dict[int, list[tuple[str, int | str | None]]] = field(default_factory=dict)
    new_params: dict[Attribute, tuple[int, ...]] = field(default_factory=dict)  # their shapes

    def additions(self) -> list[Attribute]:
        """Returns the places of new modules and parameters, which no other rank can make."""
        modules = [(number, name) for number, table in self.children.items() for name, c in table if type(c) is str]
        return [*modules, *self.new_params]


class Structure:
    """A model's modules as they were found: their children, the names of their parameters, and their settings."""

    def __init__(self) -> None:
        self.numbers: dict[nn.Module, int] = {}
        self.modules: list[nn.Module] = []
        self.paths: list[str] = []
        self.children: list[dict[str, nn.Module | None]] = []
        self.params: list[dict[str, bool]] = []  # whether each name had a parameter, and not None
        self.settings: list[dict[str, Any]] = []

    def add(self, part: nn.Module, prefix: str) -> None:
        for path, module in part.named_modules(prefix=prefix):
            if module not in self.numbers:
                self.numbers[module] = len(self.modules)
                self.modules.append(module)
                self.paths.append(path)
                self.children.append(dict(child_table(module)))
                self.params.append({name: param is not None for name, param in parameter_table(module).items()})
                self.settings.append(_settings(module))

    def path_of(self, attribute: Attribute) -> str:
        number, name = attribute
        return display_path(f"{self.paths[number]}.{name}".lstrip("."))

    def rearrangement(self) -> Rearrangement:
        found = Rearrangement()
        for number, module in enumerate(self.modules):
            children = list(child_table(module).items())
            if children != list(self.children[number].items()):
                found.children[number] = [(name, self._describe(child)) for name, child in children]
            for name, param in parameter_table(module).items():
                if param is not None and not self.params[number].get(name):
                    found.new_params[number, name] = tuple(param.shape)
        return found

    def _describe(self, child: nn.Module | None) -> int | str | None:
        if child is None or child in self.numbers:
            return None if child is None else self.numbers[child]
        inside = [(name, self._describe(each)) for name, each in child_table(child).items()]
        shapes = [(name, tuple(param.shape)) for name, param in child.named_parameters(recurse=False)]
        return f"{type(child).__name__}{inside}{shapes}"

    def arrange(self, wanted: Rearrangement) -> None:
        """Gives the modules an arrangement without additions. The empty one is that in which they were found."""
        for number, name in self.rearrangement().new_params:
            table = parameter_table(self.modules[number])
            table[name] = None
            if name not in self.params[number]:
                del table[name]
        for number, module in enumerate(self.modules):
            children = self.children[number]
            if number in wanted.children:
                children = {name: self.modules[c] if type(c) is int else None for name, c in wanted.children[number]}
            child_table(module).clear()
            child_table(module).update(children)

    def changed_settings(self) -> set[Attribute]:
        changed = set()
        for number, module in enumerate(self.modules):
            before, now = self.settings[number], _settings(module)
            changed |= {(number, name) for name in before.keys() & now.keys() if before[name] != now[name]}
        return changed

    def read_settings(self, attributes: set[Attribute]) -> dict[Attribute, Any]:
        now = {number: _settings(self.modules[number]) for number, _ in attributes}
        return {(number, name): now[number][name] for number, name in attributes if name in now[number]}

    def write_settings(self, values: dict[Attribute, Any]) -> None:
        for (number, name), value in values.items():
            vars(self.modules[number])[name] = value


def _settings(module: nn.Module) -> dict[str, Any]:
    """Returns the plain values that may say what the weights mean, such as the adapters that are merged into them."""
    return {
        name: copy.copy(value)
        for name, value in vars(module).items()
        if name != "training" and (type(value) in _SCALARS or (type(value) is list and _are_scalars(value)))
    }


def _are_scalars(values: list[Any]) -> bool:
    return all(type(value) in _SCALARS for value in values)
