"""Lists every module and tensor of a model, registered or hidden."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import nn

from shardwright.paths import join, key_of, lineage, matcher, no_match
from shardwright.planning.walk import walk, without_collections

HOLDER = "_hidden"  # the child under which hidden things are registered
MARK = "_shardwright"  # the attribute of a prepared model

# `_flat_weights` is an RNN's second list of its own parameters, which it keeps up to date itself.
_BOOKKEEPING = frozenset(vars(nn.Module())) | {"_flat_weights", "_flat_weight_refs", "_compiled_call_impl", MARK}
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")


@dataclass(eq=False)
class Found:
    """One tensor, however many ways lead to it."""

    tensor: torch.Tensor
    kind: str  # "parameter", "buffer" or "tensor"
    hidden: bool  # `model.to()` would miss it
    paths: list[str] = field(default_factory=list)
    homes: list[tuple[nn.Module, str]] = field(default_factory=list)  # where it is registered
    saved: list[str] = field(default_factory=list)  # its keys, without those of non-persistent buffers
    loose: bool = False  # something other than a module's tables points at it

    @property
    def path(self) -> str:
        return self.paths[0]

    @cached_property
    def key(self) -> str:
        return key_of(self.path)


@dataclass(eq=False)
class Survey:
    root: nn.Module
    modules: dict[str, nn.Module] = field(default_factory=dict)  # by first path; parents come first
    hidden: dict[str, nn.Module] = field(default_factory=dict)  # the outermost modules that are not registered
    tensors: list[Found] = field(default_factory=list)
    untied: dict[int, torch.Tensor] = field(default_factory=dict)  # id of a stray meta copy → the weight it is tied to

    @cached_property
    def by_key(self) -> dict[str, nn.Module]:
        return {key_of(path): module for path, module in self.modules.items()}

    @cached_property
    def keys(self) -> set[str]:
        """Everything that an option's pattern can name."""
        keys: set[str] = set()
        for path in (*self.modules, *(path for found in self.tensors for path in found.paths)):
            key = key_of(path)
            while key not in keys:
                keys.add(key)
                key = key.rpartition(".")[0]
        return keys


@without_collections()
def survey(root: nn.Module, hidden: Mapping[str, str]) -> Survey:
    return _Surveyor(root, [pattern for pattern, what in hidden.items() if what == "ignore"]).run()


def survey_registered(root: nn.Module, hidden: Mapping[str, nn.Module | torch.Tensor]) -> list[Found]:
    """The registered tensors, and those of the given hidden members. It searches for nothing else."""
    surveyor = _Surveyor(root, [])
    surveyor.add_module("", root, False, ())
    for key, member in hidden.items():
        if isinstance(member, nn.Module):
            surveyor.add_module(key, member, True, ())
        else:
            surveyor.found.setdefault(id(member), Found(member, "parameter", True, [key], saved=[key]))
    return list(surveyor.found.values())


def _lost_ties(root: nn.Module) -> dict[int, torch.Tensor]:
    """accelerate's `init_empty_weights` copies a weight as it is tied. A transformers model knows what was meant."""
    lost: dict[int, torch.Tensor] = {}
    for module in root.modules():
        ties = vars(module).get("all_tied_weights_keys")
        if ties and isinstance(ties, dict):
            weights = dict(module.named_parameters(remove_duplicate=False))
            for copy, source in ((weights.get(target), weights.get(key)) for target, key in ties.items()):
                if copy is not None and source is not None and copy is not source and copy.is_meta:
                    lost[id(copy)] = source
    return lost


class _Surveyor:
    def __init__(self, root: nn.Module, ignored: list[str]) -> None:
        self.result = Survey(root)
        self.found: dict[int, Found] = {}
        self.known: set[int] = set()
        self.unsearched: deque[tuple[str, nn.Module]] = deque()
        self.ignored = {pattern: matcher(pattern) for pattern in ignored}
        self.matched: set[str] = set()

    def run(self) -> Survey:
        self.result.untied = _lost_ties(self.result.root)
        self.add_module("", self.result.root, False, ())
        seen: set[int] = set()
        loose: list[tuple[str, torch.Tensor]] = []
        while self.unsearched:
            prefix, module = self.unsearched.popleft()
            for name, value in vars(module).items():
                if name in _BOOKKEEPING and not (name in _HOOKS and value):
                    continue
                if name in _HOOKS:
                    value = list(value.values())  # their ids differ from rank to rank
                for path, held in walk(value, join(prefix, name), seen, self.is_ignored):
                    if isinstance(held, torch.Tensor):
                        if name not in _HOOKS and not self.is_ignored(path):  # hooks hold what they have observed
                            loose.append((path, held))
                    elif id(held) not in self.known and not self.is_ignored(path) and self.is_part(held):
                        self.result.hidden[path] = held
                        self.add_module(path, held, True, ())
        for path, tensor in loose:
            self.add_loose(path, tensor)
        self.result.tensors = list(self.found.values())
        for pattern in self.ignored.keys() - self.matched:
            hidden = [*self.result.hidden, *(found.path for found in self.result.tensors if found.hidden)]
            raise no_match("hidden", pattern, {key for p in hidden for key in lineage(key_of(p))}, "nothing hidden")
        return self.result

    def is_ignored(self, path: str, _value: Any = None) -> bool:
        patterns = {pattern for pattern, matches in self.ignored.items() if matches(key_of(path))}
        self.matched |= patterns
        return bool(patterns)

    def is_part(self, module: nn.Module) -> bool:
        """An owner of the model is not a part of it, and neither is a model that was prepared by itself."""
        return not any(inner is self.result.root or MARK in vars(inner) for inner in module.modules())

    def add_module(self, path: str, module: nn.Module, hidden: bool, above: tuple[int, ...]) -> None:
        if id(module) in above or (hidden and id(module) in self.known):
            return
        if id(module) not in self.known:
            self.known.add(id(module))
            self.result.modules[path] = module
            self.unsearched.append((path, module))
        for kind, table in (("parameter", module._parameters), ("buffer", module._buffers)):
            for name, tensor in table.items():
                if tensor is None:
                    continue
                tensor = self.result.untied.get(id(tensor), tensor)
                if id(tensor) not in self.found:
                    self.found[id(tensor)] = Found(tensor, kind, hidden)
                found = self.found[id(tensor)]
                if not any(home is module and slot == name for home, slot in found.homes):
                    found.homes.append((module, name))
                if found.hidden == hidden:
                    found.paths.append(join(path, name))
                    if name not in module._non_persistent_buffers_set:
                        found.saved.append(key_of(found.paths[-1]))
        for name, child in module._modules.items():
            if child is not None and name != HOLDER and not (hidden and self.is_ignored(join(path, name))):
                self.add_module(join(path, name), child, hidden, (*above, id(module)))

    def add_loose(self, path: str, tensor: torch.Tensor) -> None:
        if id(tensor) not in self.found:
            if tensor.grad_fn is not None:  # an activation or a computed weight, which the next forward replaces
                return
            kind = "parameter" if isinstance(tensor, nn.Parameter) or tensor.requires_grad else "tensor"
            self.found[id(tensor)] = Found(tensor, kind, True, [path], saved=[key_of(path)])
        self.found[id(tensor)].loose = True
