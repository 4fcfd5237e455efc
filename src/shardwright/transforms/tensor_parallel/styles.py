"""Gives layers torch's column and row styles."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from shardwright._compat.modules import buffer_table, parameter_table
from shardwright.planning.splits.declared import COLUMNS, ROWS
from shardwright.transforms.tensor_parallel.scopes import Scope

# How each style's input and output lie on the ranks.
_LAYOUTS: dict[str, tuple[Placement, Placement]] = {
    "column": (Replicate(), Shard(-1)),
    "column_gathered": (Replicate(), Replicate()),
    "row": (Shard(-1), Replicate()),
    "row_scattered": (Replicate(), Replicate()),
    "vocabulary": (Replicate(), Replicate()),
}


def give_style(layer: nn.Module, style: str, dim: int, mesh: DeviceMesh) -> None:
    """Makes DTensors of the layer's weight, which is cut along `dim`, and of a column's bias."""
    params, buffers = parameter_table(layer), buffer_table(layer)
    # torch would make DTensors of these too. They stay plain, like all else that is not split.
    plain_bias, plain_buffers = params.get("bias") if style in ROWS else None, dict(buffers)
    buffers.clear()
    if plain_bias is not None:
        params["bias"] = None

    before, after = _LAYOUTS[style]
    if isinstance(layer, (nn.Linear, nn.Embedding)):
        kind = ColwiseParallel if style in COLUMNS else RowwiseParallel
        parallelize_module(layer, mesh, kind(input_layouts=before, output_layouts=after), src_data_rank=None)
    else:
        _style_other_class(layer, style, dim, mesh)

    if style == "vocabulary":
        layer.register_forward_pre_hook(_check_ids, prepend=True)
    buffers.update(plain_buffers)
    if plain_bias is not None:
        params["bias"] = plain_bias
        forever = ExitStack()
        Scope(layer, forever).show(layer, "bias", partial(_replicated, mesh), forever)


def _style_other_class(layer: nn.Module, style: str, dim: int, mesh: DeviceMesh) -> None:
    """Does what torch's styles do, for a linear layer that they refuse, such as GPT-2's Conv1D."""
    for name, param in list(layer.named_parameters()):
        placed = distribute_tensor(param, mesh, [Shard(dim if name == "weight" else 0)], src_data_rank=None)
        parameter_table(layer)[name] = nn.Parameter(placed, param.requires_grad)
    before, after = _LAYOUTS[style]

    def take(_layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        x = args[0] if isinstance(args[0], DTensor) else DTensor.from_local(args[0], mesh, [before], run_check=False)
        return (x.redistribute(placements=[Shard(-1)]) if style == "row_scattered" else x, *args[1:])

    def give(_layer: nn.Module, _args: Any, output: DTensor) -> torch.Tensor:
        return output.redistribute(placements=[after], async_op=True).to_local()

    layer.register_forward_pre_hook(take)
    layer.register_forward_hook(give)


def _check_ids(embedding: Any, args: tuple[Any, ...]) -> None:
    """An id that no rank has would embed as zeros. This lookup fails as the whole one does, without a host sync."""
    ids = args[0]
    F.embedding(ids, torch.empty(embedding.num_embeddings, 1, device=ids.device))


def _replicated(mesh: DeviceMesh, tensor: torch.Tensor) -> DTensor:
    return DTensor.from_local(tensor, mesh, [Replicate()], run_check=False)


def sum_gradient(mesh: DeviceMesh, tensor: torch.Tensor) -> torch.Tensor:
    return _replicated(mesh, tensor).to_local(grad_placements=[Partial()])


def make_plain(_layer: nn.Module, _args: Any, output: torch.Tensor) -> torch.Tensor:
    """Returns a style's output as an ordinary tensor, without a copy.

    Autograd takes it for a view that may not be changed in place. And while it stands for a running collective, a
    compiled function that is given it returns no gradient for it.
    """
    return output.clone() if torch.compiler.is_compiling() else _Plain.apply(output)


class _Plain(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, tensor: Any) -> torch.Tensor:
        return (tensor.wait() if hasattr(tensor, "wait") else tensor).detach()

    @staticmethod
    def backward(_context: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


class SharedInput:
    """Gives columns that take one tensor the same DTensor, so that its gradient is all-reduced once for them all."""

    def __init__(self, columns: list[nn.Module], mesh: DeviceMesh) -> None:
        self.mesh = mesh
        self.last: tuple[torch.Tensor, DTensor] | None = None
        for column in columns:
            column.register_forward_pre_hook(partial(self._take, column is columns[0], column is columns[-1]))

    def _take(self, is_first: bool, is_last: bool, _layer: nn.Module, args: tuple[Any, ...]) -> Any:
        if torch.compiler.is_compiling() or not (torch.is_grad_enabled() and args[0].requires_grad):
            return None
        if is_first or self.last is None or self.last[0] is not args[0]:
            self.last = args[0], _replicated(self.mesh, args[0])
        shared = self.last[1]
        if is_last:
            self.last = None
        return (shared, *args[1:])
