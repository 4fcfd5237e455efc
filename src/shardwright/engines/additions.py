"""What an engine has added to a model's modules: hooks, attributes and a class. It is observed, not listed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shardwright._compat.hook_tables import hook_tables
from shardwright.planning.plan import ModelPlan
from shardwright.planning.tensor_info import TensorInfo


@dataclass(frozen=True, kw_only=True)
class Added:
    """The engine's part of one module."""

    own_class: type[nn.Module]  # the module's class before the engine replaced it
    attributes: set[str]
    hooks: set[int]


class Additions:
    """Tells the engine's part of a model from the script's."""

    def __init__(self, model: ModelPlan) -> None:
        self.root = model.survey.root
        self.by_module: dict[nn.Module, Added] = {}
        # DeepSpeed keeps its state among the script's own attributes of a parameter.
        self.param_attributes: dict[TensorInfo, dict[str, Any]] = {
            info: dict(vars(info.tensor)) for info in model.tensors if vars(info.tensor) and not info.packing
        }
        # Those that `prepare` has placed, and that `model.to()` would miss.
        self.loose_tensors: list[torch.Tensor] = [info.tensor for info in model.tensors if info.kind == "tensor"]

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Takes whatever is added to the modules inside the block for the engine's."""
        before = {module: (type(module), set(vars(module)), _hook_ids(module)) for module in self.root.modules()}
        yield
        for module, (kind, names, hooks) in before.items():
            added = Added(own_class=kind, attributes=vars(module).keys() - names, hooks=_hook_ids(module) - hooks)
            if added.attributes or added.hooks or kind is not type(module):
                self.by_module[module] = added


def _hook_ids(module: nn.Module) -> set[int]:
    return {key for table in hook_tables(module) for key in table}
