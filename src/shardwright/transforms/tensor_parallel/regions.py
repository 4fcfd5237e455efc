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
from shardwright.planning.splits.shapes import LocalShapes
from shardwright.transforms.tensor_parallel.scopes import Scope
from shardwright.transforms.tensor_parallel.streams import OwnStream

SumGradient = Callable[[torch.Tensor], torch.Tensor]  # the identity, whose backward sums over the ranks


def adapt_region(
    region: Region, modules: dict[str, nn.Module], mesh: Mesh, sum_gradient: SumGradient, undo: ExitStack
) -> None:
    if not (region.divided or region.summed or region.fits_shapes or region.draws):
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
    """Also fits shapes, and changes between the shared random stream and the rank's own."""

    def __init__(self, region: Region, modules: dict[str, nn.Module], mesh: Mesh, undo: ExitStack) -> None:
        super().__init__(modules[region.owner], undo)
        self.shapes = LocalShapes(mesh.tensor.size, region.sections) if region.fits_shapes else None
        self.stream = OwnStream(mesh) if region.draws else None
        if region.draws:
            columns = [modules[fqn] for fqn in region.columns]
            for column in columns[1:]:
                undo.enter_context(column.register_forward_pre_hook(self._end_stream))
            for column in columns:
                undo.enter_context(column.register_forward_hook(self._begin_stream))
            undo.enter_context(modules[region.row].register_forward_hook(self._end_stream))

    def run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.stream:
            self.stream.shared = None  # of a recomputation that stopped early
        self.is_running = True
        try:
            if self.shapes is None:
                return forward(*args, **kwargs)
            with self.shapes:
                return forward(*args, **kwargs)
        finally:
            self.is_running = False
            self._end_stream()  # if the call has raised

    def _begin_stream(self, module: nn.Module, *_: Any) -> None:
        if self.stream and module.training and self.applies:
            self.stream.begin()

    def _end_stream(self, *_: Any) -> None:
        if self.stream and self.stream.shared is not None:
            self.stream.end()
