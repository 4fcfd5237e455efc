"""Lists every module and tensor of a model, registered or hidden."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch
from torch import nn

from shardwright._compat.layers import DERIVED_ATTRIBUTES
from shardwright._compat.modules import (
    FORWARD_HOOK_TABLES,
    buffer_table,
    child_table,
    non_persistent_names,
    parameter_table,
)
from shardwright.garbage import without_collections
from shardwright.paths import ancestors, fqn_of, join, matcher, no_match
from shardwright.planning.four_bit import is_four_bit, is_quant_state
from shardwright.planning.tensor_info import TensorInfo
from shardwright.planning.walk import walk

HIDDEN_CHILD = "_hidden"  # the child under which hidden things are registered
PREPARED = "_shardwright"  # the attribute of a prepared model

_BOOKKEEPING = frozenset(vars(nn.Module())) | DERIVED_ATTRIBUTES | {PREPARED}


@dataclass(eq=False)
class Survey:
    """Everything that one model is made of."""

    root: nn.Module
    modules: dict[str, nn.Module] = field(default_factory=dict)  # by first path; parents come first
    hidden: dict[str, nn.Module] = field(default_factory=dict)  # the outermost modules that are not registered
    tensors: list[TensorInfo] = field(default_factory=list)
    untied: dict[int, torch.Tensor] = field(default_factory=dict)  # id of a stray meta copy → the weight it is tied to

    @cached_property
    def by_fqn(self) -> dict[str, nn.Module]:
        return {fqn_of(path): module for path, module in self.modules.items()}

    @cached_property
    def fqns(self) -> set[str]:
        """Everything that an option's pattern can name."""
        fqns: set[str] = set()
        for path in (*self.modules, *(path for info in self.tensors for path in info.paths)):
            fqn = fqn_of(path)
            while fqn not in fqns:
                fqns.add(fqn)
                fqn = fqn.rpartition(".")[0]
        return fqns


@without_collections()
def survey(root: nn.Module, hidden: Mapping[str, str]) -> Survey:
    """Lists what the model holds. `hidden` is the option of that name, whose ignored paths are left out."""
    return _Surveyor(root, [pattern for pattern, what in hidden.items() if what == "ignore"]).run()


def survey_registered(root: nn.Module, hidden: Mapping[str, nn.Module | torch.Tensor]) -> list[TensorInfo]:
    """The registered tensors, and those of the given hidden members. It searches for nothing else."""
    surveyor = _Surveyor(root, [])
    surveyor.add_module("", root, False, ())
    for fqn, member in hidden.items():
        if isinstance(member, nn.Module):
            surveyor.add_module(fqn, member, True, ())
        else:
            info: TensorInfo = TensorInfo(tensor=member, kind="parameter", hidden=True, paths=[fqn], fqns=[fqn])
            surveyor.infos.setdefault(id(member), info)
    return list(surveyor.infos.values())


def _lost_ties(root: nn.Module) -> dict[int, torch.Tensor]:
    """accelerate's `init_empty_weights` copies a weight as it is tied. A transformers model knows what was meant."""
    lost: dict[int, torch.Tensor] = {}
    for module in root.modules():
        ties = vars(module).get("all_tied_weights_keys")
        if ties and isinstance(ties, dict):
            weights = dict(module.named_parameters(remove_duplicate=False))
            for copy, source in ((weights.get(target), weights.get(fqn)) for target, fqn in ties.items()):
                if copy is not None and source is not None and copy is not source and copy.is_meta:
                    lost[id(copy)] = source
    return lost


class _Surveyor:
    def __init__(self, root: nn.Module, ignored: list[str]) -> None:
        self.result = Survey(root)
        self.infos: dict[int, TensorInfo] = {}
        self.known: set[int] = set()
        self.unsearched: deque[tuple[str, nn.Module]] = deque()
        self.ignored = {pattern: matcher(pattern) for pattern in ignored}
        self.matched: set[str] = set()

    def run(self) -> Survey:
        self.result.untied = _lost_ties(self.result.root)
        self.add_module("", self.result.root, False, ())
        seen: set[int] = set()
        unregistered: list[tuple[str, torch.Tensor]] = []
        while self.unsearched:
            prefix, module = self.unsearched.popleft()
            for name, value in vars(module).items():
                if name in _BOOKKEEPING and not (name in FORWARD_HOOK_TABLES and value):
                    continue
                if is_quant_state(value) and any(map(is_four_bit, parameter_table(module).values())):
                    continue  # a 4-bit layer's spare reference to its weight's scales, which go with the weight
                if name in FORWARD_HOOK_TABLES:
                    value = list(value.values())  # their ids differ from rank to rank
                for path, held in walk(value, join(prefix, name), seen, self.is_ignored):
                    if isinstance(held, torch.Tensor):
                        if name not in FORWARD_HOOK_TABLES and not self.is_ignored(
                            path
                        ):  # hooks hold what they have observed
                            unregistered.append((path, held))
                    elif id(held) not in self.known and not self.is_ignored(path) and self.is_part(held):
                        self.result.hidden[path] = held
                        self.add_module(path, held, True, ())
        for path, tensor in unregistered:
            self.add_unregistered(path, tensor)
        self.result.tensors = list(self.infos.values())
        for pattern in self.ignored.keys() - self.matched:
            hidden = [*self.result.hidden, *(info.path for info in self.result.tensors if info.hidden)]
            raise no_match("hidden", pattern, {fqn for p in hidden for fqn in ancestors(fqn_of(p))}, "nothing hidden")
        return self.result

    def is_ignored(self, path: str, _value: Any = None) -> bool:
        patterns = {pattern for pattern, matches in self.ignored.items() if matches(fqn_of(path))}
        self.matched |= patterns
        return bool(patterns)

    def is_part(self, module: nn.Module) -> bool:
        """An owner of the model is not a part of it, and neither is a model that was prepared by itself."""
        return not any(inner is self.result.root or PREPARED in vars(inner) for inner in module.modules())

    def add_module(self, path: str, module: nn.Module, hidden: bool, above: tuple[int, ...]) -> None:
        if id(module) in above or (hidden and id(module) in self.known):
            return
        if id(module) not in self.known:
            self.known.add(id(module))
            self.result.modules[path] = module
            self.unsearched.append((path, module))
        tables: dict[Literal["parameter", "buffer"], Mapping[str, torch.Tensor | None]]
        tables = {"parameter": parameter_table(module), "buffer": buffer_table(module)}
        for kind, table in tables.items():
            for name, tensor in table.items():
                if tensor is None:
                    continue
                tensor = self.result.untied.get(id(tensor), tensor)
                if id(tensor) not in self.infos:
                    self.infos[id(tensor)] = TensorInfo(tensor=tensor, kind=kind, hidden=hidden)
                info = self.infos[id(tensor)]
                if not any(owner is module and slot == name for owner, slot in info.owners):
                    info.owners.append((module, name))
                if info.hidden == hidden:
                    info.paths.append(join(path, name))
                    if name not in non_persistent_names(module):
                        info.fqns.append(fqn_of(info.paths[-1]))
        for name, child in child_table(module).items():
            if child is not None and name != HIDDEN_CHILD and not (hidden and self.is_ignored(join(path, name))):
                self.add_module(join(path, name), child, hidden, (*above, id(module)))

    def add_unregistered(self, path: str, tensor: torch.Tensor) -> None:
        if id(tensor) not in self.infos:
            if tensor.grad_fn is not None:  # an activation or a computed weight, which the next forward replaces
                return
            is_param = isinstance(tensor, nn.Parameter) or tensor.requires_grad
            self.infos[id(tensor)] = TensorInfo(
                tensor=tensor,
                kind="parameter" if is_param else "tensor",
                hidden=True,
                paths=[path],
                fqns=[fqn_of(path)],
            )
        self.infos[id(tensor)].aliased = True
