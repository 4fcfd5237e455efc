"""`compile=True`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardwright._compat.compiler import side_effects_once
from shardwright.planning.plan import ModelPlan
from shardwright.transforms.override import Override


def compile_blocks(model: ModelPlan) -> None:
    """Compiles each block at its first call, or the whole model if it has none."""
    for fqn in model.blocks or [""]:
        _Compiled(model.survey.by_fqn[fqn], is_recomputed=bool(model.recomputed))


class _Compiled(Override):
    """Compiles `forward` alone, so that the engine's hooks around it stay outside the graph."""

    is_recomputed = False  # in a model that was pickled without it

    def __init__(self, module: nn.Module, is_recomputed: bool) -> None:
        super().__init__(module, "forward")
        self.is_recomputed = is_recomputed
        self.compiled: Callable[..., Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.compiled is None:
            self.compiled = torch.compile(self.__wrapped__)
        if not self.is_recomputed or torch.compiler.is_compiling():
            return self.compiled(*args, **kwargs)
        with side_effects_once():  # or it would give up on the whole block, as on a transformers layer
            return self.compiled(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "compiled": None}
