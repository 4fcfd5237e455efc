"""Registers hidden modules and weights, so that engines see them, without changing what the model means."""

from typing import Any

import torch
from torch import nn

from shardwright.paths import key_of, lineage
from shardwright.planning.plan import ModelPlan
from shardwright.planning.survey import HOLDER

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


class Hidden(nn.Module):
    """Holds what was hidden. In a state dict, what trains appears under its own key and the rest not at all."""

    def __init__(self, key: str) -> None:
        super().__init__()
        self.key = key  # its own, from the root
        self.keys: dict[str, str] = {}  # each member's name here → its key in the model
        self.shown: set[str] = set()  # the members that train
        self.follow: set[str] = set()  # those that follow `model.train()`

    def add(self, key: str, member: nn.Module | torch.Tensor) -> str:
        name = key.replace(".", "_")
        while name in self.keys or hasattr(self, name):
            name += "_"
        table: Any = self._modules if isinstance(member, nn.Module) else self._parameters
        table[name], self.keys[name] = member, key
        return name

    def follow_replacements(self, root: nn.Module) -> None:
        """Holds the module that each key leads to now, if the script has put another in the list or the dict."""
        for name in self._modules:
            found: object = root
            for part in self.keys[name].split("."):
                found = _member(found, part)
            if isinstance(found, nn.Module):
                self._modules[name] = found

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
        if not prefix.endswith(self.key + "."):
            return destination
        for inner, value in super().state_dict(keep_vars=keep_vars).items():
            name, dot, rest = inner.partition(".")
            if name in self.shown:
                destination[prefix.removesuffix(self.key + ".") + self.keys[name] + dot + rest] = value
        return destination

    def before_load(self, _root: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        names = {prefix + key: name for name, key in self.keys.items()}
        for key in list(state):
            if member := next((above for above in lineage(key) if above in names), None):
                state[f"{prefix}{self.key}.{names[member]}{key[len(member) :]}"] = state.pop(key)

    def after_load(self, _root: nn.Module, report: Any) -> None:
        """A state dict from before `prepare` lacks every hidden weight, and must still load strictly."""
        report.missing_keys[:] = [key for key in report.missing_keys if f".{self.key}." not in f".{key}"]


def _member(owner: object, name: str) -> object:
    if isinstance(owner, (list, tuple)) and name.isdecimal():
        return owner[int(name)] if int(name) < len(owner) else None
    if isinstance(owner, dict):
        return next((value for key, value in owner.items() if str(key) == name), None)
    return getattr(owner, name, None)


def register(model: ModelPlan) -> None:
    survey = model.survey
    for found in model.frozen:
        found.tensor.requires_grad_(False)
    weights = [found for found in survey.tensors if found.kind == "parameter" and not found.homes]
    if not survey.hidden and not weights:
        return
    holder = _holder(survey.root)
    training = {key for t in model.tensors if t.trains and t.found.hidden for key in lineage(t.found.key)}
    adopted = {key for found in model.adopted for key in lineage(found.key)}
    for path, module in survey.hidden.items():
        key = key_of(path)
        name = next((n for n, member in holder._modules.items() if member is module), None) or holder.add(key, module)
        holder.follow |= {name} if key in adopted else set()
    for found in weights:
        name = next((n for n, member in holder._parameters.items() if member is found.tensor), "")
        found.homes.append((holder, name or holder.add(found.key, found.tensor)))
    holder.shown = {name for name, key in holder.keys.items() if key in training}


def _holder(root: nn.Module) -> Hidden:
    # A new child would change a container's length and its last item, so one of its members takes it.
    hosts = (item for item in root.named_modules() if not isinstance(item[1], _CONTAINERS))
    key, host = next(hosts, ("", root))
    holder = host._modules.get(HOLDER)
    if not isinstance(holder, Hidden):
        holder = host._modules[HOLDER] = Hidden(f"{key}.{HOLDER}".lstrip("."))
        root.register_load_state_dict_pre_hook(holder.before_load)
        root.register_load_state_dict_post_hook(holder.after_load)
    return holder
