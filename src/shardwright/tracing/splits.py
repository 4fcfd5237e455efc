"""Has a traced model allocate what one rank does under context and tensor parallelism, with no process group."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from shardwright.distributed.mesh import Mesh
from shardwright.planning.plan import ModelPlan
from shardwright.planning.splits.declared import COLUMNS
from shardwright.transforms.context_parallel import Ranks
from shardwright.transforms.tensor_parallel import adapt_modules


class AbsentRanks(Ranks):
    """The first rank, which has the most tokens. Its collectives allocate their results and send nothing."""

    def __init__(self, size: int) -> None:
        self.rank, self.size = 0, size

    def all_to_all(self, send: torch.Tensor, send_sizes: list[int], receive_sizes: list[int]) -> torch.Tensor:
        return send.new_zeros(sum(receive_sizes))

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.contiguous().expand(self.size, *tensor.shape).clone(memory_format=torch.contiguous_format)

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone(memory_format=torch.contiguous_format)


def imitate_split_layers(model: ModelPlan, mesh: Mesh) -> ExitStack:
    """The layers' weights have a rank's shapes already. Closing the result gives the modules their classes back."""
    ranks = mesh.tensor.size
    for fqn, style in model.styles.items():
        layer = model.survey.by_fqn[fqn]
        if style == "row_scattered":
            layer.register_forward_pre_hook(partial(_scatter, ranks))
        if style in COLUMNS and "nf" in vars(layer):  # Conv1D shapes its output by this, which a DTensor divides
            vars(layer)["nf"] //= ranks
        if style == "vocabulary":
            layer.register_forward_hook(partial(_embed, ranks))
        elif style == "column_gathered":
            layer.register_forward_hook(partial(_gather, ranks))
        elif style != "column" or fqn in model.overwritten:
            layer.register_forward_hook(_copy)
    return adapt_modules(replace(model, regions=[replace(each, draws=False) for each in model.regions]), mesh)


def _copy(_layer: nn.Module, _args: Any, output: torch.Tensor) -> torch.Tensor:
    """An all-reduce, which makes a new tensor."""
    return output.clone()


def _embed(ranks: int, layer: Any, _args: Any, output: torch.Tensor) -> torch.Tensor:
    return _Embedded.apply(output, layer.weight, ranks)


def _gather(ranks: int, _layer: nn.Module, _args: Any, output: torch.Tensor) -> torch.Tensor:
    return _Gather.apply(output, ranks)


def _scatter(ranks: int, _layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (args[0].chunk(ranks, -1)[0].contiguous(), *args[1:])


class _Embedded(torch.autograd.Function):
    """An all-reduce. torch then computes the gradient of the whole vocabulary, and copies the rank's rows from it."""

    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, weight: torch.Tensor, ranks: int) -> torch.Tensor:
        ctx.shape, ctx.ranks = weight.shape, ranks
        return output.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        if ctx.needs_input_grad[1]:
            gradients[0].new_zeros(ctx.ranks, *ctx.shape)[0].clone()
        return gradients[0], None, None


class _Gather(torch.autograd.Function):
    """An all-gather stacks the parts, which are then copied side by side."""

    @staticmethod
    def forward(ctx: Any, part: torch.Tensor, ranks: int) -> torch.Tensor:
        ctx.ranks = ranks
        return torch.cat(torch.stack([part] * ranks).unbind(), -1)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradients[0].chunk(ctx.ranks, -1)[0].contiguous(), None
