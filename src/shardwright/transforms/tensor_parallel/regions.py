"""Has the code between a pair's layers run on a rank's heads or features."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from shardwright.distributed.mesh import Mesh
from shardwright.planning.plan import Region
from shardwright.planning.splits.local import LocalConfig
from shardwright.transforms.tensor_parallel.scopes import Scope
from shardwright.transforms.tensor_parallel.streams import OwnStream

SumGradient = Callable[[torch.Tensor], torch.Tensor]  # the identity, whose backward sums over the ranks


def adapt_region(
    region: Region, modules: dict[str, nn.Module], mesh: Mesh, sum_gradient: SumGradient, undo: ExitStack
) -> None:
    if not (region.divided or region.summed or region.narrows_input or region.draws):
        return
    ranks = mesh.tensor.size
    scope = _RegionScope(region, modules, mesh, undo)
    settings: dict[str, list[str]] = {}
    for fqn, path in region.divided:
        if path.startswith("config."):
            settings.setdefault(fqn, []).append(path.removeprefix("config."))
        else:
            scope.show(modules[fqn], path, partial(_divided, ranks), undo)
    for fqn, names in settings.items():
        config = modules[fqn].config
        local = LocalConfig(config, {name: getattr(config, name) // ranks for name in names})
        scope.show(modules[fqn], "config", partial(_instead, local), undo)
    for fqn, dim in region.summed:
        owner, _, name = fqn.rpartition(".")
        scope.show(modules[owner], name, partial(_used_in_part, sum_gradient, dim, mesh.tensor.rank, ranks), undo)


def _divided(ranks: int, count: int) -> int:
    return count // ranks


def _instead(local: LocalConfig, _whole: Any) -> LocalConfig:
    return local


def _used_in_part(sum_gradient: SumGradient, dim: int | None, rank: int, ranks: int, param: Any) -> torch.Tensor:
    param = sum_gradient(param) if param.requires_grad and torch.is_grad_enabled() else param
    return param if dim is None else param.chunk(ranks, dim)[rank]


class _RegionScope(Scope):
    """Narrows the owner's input, and changes between the shared random stream and the rank's own."""

    def __init__(self, region: Region, modules: dict[str, nn.Module], mesh: Mesh, undo: ExitStack) -> None:
        super().__init__(modules[region.owner], undo)
        self.ranks, self.narrows_input = mesh.tensor.size, region.narrows_input
        self.whole: torch.Tensor | None = None
        self.narrowed: torch.Tensor | None = None
        self.stream = OwnStream(mesh) if region.draws else None
        columns = [modules[fqn] for fqn in region.columns]
        if region.narrows_input:
            for column in columns:
                undo.enter_context(column.register_forward_pre_hook(self._widen, prepend=True))
        if region.draws:
            for column in columns[1:]:
                undo.enter_context(column.register_forward_pre_hook(self._end_stream))
            for column in columns:
                undo.enter_context(column.register_forward_hook(self._begin_stream))
            undo.enter_context(modules[region.row].register_forward_hook(self._end_stream))

    def enter(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        self.is_running = True
        if self.stream:
            self.stream.shared = None  # of a recomputation that stopped early
        if not self.narrows_input:
            return args
        self.whole, self.narrowed = args[0], args[0][..., : args[0].shape[-1] // self.ranks]
        return (self.narrowed, *args[1:])

    def leave(self) -> None:
        self.is_running, self.whole, self.narrowed = False, None, None
        if self.stream and self.stream.shared is not None:  # the call has raised
            self.stream.end()

    def _widen(self, _module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return (self.whole, *args[1:]) if args[0] is self.narrowed else args

    def _begin_stream(self, module: nn.Module, *_: Any) -> None:
        if self.stream and module.training and self.applies:
            self.stream.begin()

    def _end_stream(self, *_: Any) -> None:
        if self.stream and self.stream.shared is not None:
            self.stream.end()
