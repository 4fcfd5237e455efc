"""What a prepared model holds now. The live model is the truth, and the engine's records are a cache of it."""

import torch
from torch import nn

from shardwright._compat.modules import (
    child_table,
    parameter_table,
)
from shardwright.planning.survey import survey_registered
from shardwright.planning.tensor_info import TensorInfo
from shardwright.transforms.hidden import Hidden


def survey_prepared(root: nn.Module) -> list[TensorInfo]:
    """The parameters and buffers of a prepared model, hidden ones too, under the keys that they have now."""
    members: dict[str, nn.Module | torch.Tensor] = {}
    for holder in list(root.modules()):
        if isinstance(holder, Hidden):
            holder.follow_replacements(root)
            table = {**child_table(holder), **dict(parameter_table(holder).items())}
            members |= {holder.fqns[name]: member for name, member in table.items() if member is not None}
    return survey_registered(root, members)


class Contents:
    """The model's modules, and a check that is cheap enough for every step of whether they hold what they held."""

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.modules: dict[str, nn.Module] = dict(root.named_modules())
        self.members: list[object] = []  # kept alive, so that no new object can take the id of one
        self.ids: list[int] = []
        self.stand_ins: dict[int, int] = {}  # from the id of an engine's gathered copy to that of its parameter

    def list_members(self) -> list[object]:
        members: list[object] = []
        for module in self.modules.values():
            if type(module) is Hidden:
                module.follow_replacements(self.root)
            members += child_table(module).values()
            table = parameter_table(module)
            members += table.values()
            members += table.keys()  # `prune.remove` changes nothing but a name
        return members

    def have_changed(self) -> bool:
        ids = list(map(id, self.list_members()))
        return ids != self.ids and list(map(self.stand_ins.get, ids, ids)) != self.ids

    def refresh(self) -> None:
        self.modules = dict(self.root.named_modules())
        self.members = self.list_members()
        self.ids = [self.stand_ins.get(key, key) for key in map(id, self.members)]
