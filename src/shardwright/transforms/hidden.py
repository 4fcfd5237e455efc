"""Registers hidden modules and weights, so that engines see them, without changing what the model means."""

from typing import Any

import torch
from torch import nn

from shardwright._compat.modules import (
    child_table,
    parameter_table,
)
from shardwright.paths import ancestors, fqn_of
from shardwright.planning.plan import ModelPlan
from shardwright.planning.survey import HIDDEN_CHILD

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


class Hidden(nn.Module):
    """Holds what was hidden. In a state dict, what trains appears under its own key and the rest not at all."""

    def __init__(self, fqn: str) -> None:
        super().__init__()
        self.fqn = fqn  # its own, from the root
        self.fqns: dict[str, str] = {}  # each member's name here → its key in the model
        self.trained: set[str] = set()  # the members that train
        self.follow: set[str] = set()  # those that follow `model.train()`

    def add(self, fqn: str, member: nn.Module | torch.Tensor) -> str:
        name = fqn.replace(".", "_")
        while name in self.fqns or hasattr(self, name):
            name += "_"
        table: Any = child_table(self) if isinstance(member, nn.Module) else parameter_table(self)
        table[name], self.fqns[name] = member, fqn
        return name

    def show(self, fqn: str) -> None:
        """Puts the member that has this tensor into the state dict."""
        self.trained |= {name for name, fqn in self.fqns.items() if fqn in ancestors(fqn)}

    def follow_replacements(self, root: nn.Module) -> None:
        """Holds the module that each key leads to now, if the script has put another in the list or the dict."""
        for name in child_table(self):
            member: object = root
            for part in self.fqns[name].split("."):
                member = _member(member, part)
            if isinstance(member, nn.Module):
                child_table(self)[name] = member

    def forward(self, value: Any) -> Any:
        """Changes nothing, for a model that calls each of its children in turn."""
        return value

    def train(self, mode: bool = True) -> "Hidden":
        self.training = mode
        for name in self.follow:
            self.get_submodule(name).train(mode)
        return self

    def state_dict(self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
        destination = {} if destination is None else destination
        if not prefix.endswith(self.fqn + "."):
            return destination
        for inner, value in super().state_dict(keep_vars=keep_vars).items():
            name, dot, rest = inner.partition(".")
            if name in self.trained:
                destination[prefix.removesuffix(self.fqn + ".") + self.fqns[name] + dot + rest] = value
        return destination

    def before_load(self, _root: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        names = {prefix + fqn: name for name, fqn in self.fqns.items()}
        for fqn in list(state):
            if member := next((above for above in ancestors(fqn) if above in names), None):
                state[f"{prefix}{self.fqn}.{names[member]}{fqn[len(member) :]}"] = state.pop(fqn)

    def after_load(self, _root: nn.Module, report: Any) -> None:
        """A state dict from before `prepare` lacks every hidden weight, and must still load strictly."""
        report.missing_keys[:] = [fqn for fqn in report.missing_keys if f".{self.fqn}." not in f".{fqn}"]


def _member(owner: object, name: str) -> object:
    if isinstance(owner, (list, tuple)) and name.isdecimal():
        return owner[int(name)] if int(name) < len(owner) else None
    if isinstance(owner, dict):
        return next((value for fqn, value in owner.items() if str(fqn) == name), None)
    return getattr(owner, name, None)


def register_hidden(model: ModelPlan) -> None:
    """Freezes what the plan freezes, and puts every hidden module and parameter under one child of the model."""
    survey = model.survey
    for info in model.frozen:
        info.tensor.requires_grad_(False)
    params = [info for info in survey.tensors if info.kind == "parameter" and not info.owners]
    if not survey.hidden and not params:
        return
    holder = _holder(survey.root)
    training = {fqn for t in model.tensors if t.trains and t.hidden for fqn in ancestors(t.fqn)}
    adopted = {fqn for info in model.adopted for fqn in ancestors(info.fqn)}
    for path, module in survey.hidden.items():
        fqn = fqn_of(path)
        name = next((n for n, member in child_table(holder).items() if member is module), None) or holder.add(
            fqn, module
        )
        if fqn in adopted:
            holder.follow.add(name)
    for info in params:
        name = next((n for n, member in parameter_table(holder).items() if member is info.tensor), "")
        info.owners.append((holder, name or holder.add(info.fqn, info.tensor)))
    holder.trained = {name for name, fqn in holder.fqns.items() if fqn in training}


def _holder(root: nn.Module) -> Hidden:
    # A new child would change a container's length and its last item, so one of its members takes it.
    hosts = (item for item in root.named_modules() if not isinstance(item[1], _CONTAINERS))
    fqn, host = next(hosts, ("", root))
    holder = child_table(host).get(HIDDEN_CHILD)
    if not isinstance(holder, Hidden):
        holder = child_table(host)[HIDDEN_CHILD] = Hidden(f"{fqn}.{HIDDEN_CHILD}".lstrip("."))
        root.register_load_state_dict_pre_hook(holder.before_load)
        root.register_load_state_dict_post_hook(holder.after_load)
    return holder
