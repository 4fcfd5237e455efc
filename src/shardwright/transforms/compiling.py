"""`compile=True`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardwright.planning.plan import ModelPlan
from shardwright.transforms.override import Override


def compile_blocks(model: ModelPlan) -> None:
    """Compiles each block at its first call, or the whole model if it has none."""
    for module in model.block_modules or [model.survey.root]:
        _Compiled(module)


class _Compiled(Override):
    """Compiles `forward` alone, so that the engine's hooks around it stay outside the graph."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, "forward")
        self.compiled: Callable[..., Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.compiled is None:
            self.compiled = torch.compile(self.__wrapped__)
        return self.compiled(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "compiled": None}
