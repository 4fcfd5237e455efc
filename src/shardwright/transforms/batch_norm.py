"""`sync_batchnorm=True`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardwright._compat.layers import AnyDimBatchNorm, BatchNorm
from shardwright.distributed.mesh import Mesh
from shardwright.distributed.world import current_world
from shardwright.planning.plan import ModelPlan


def synchronize_batch_norm(model: ModelPlan, device: torch.device) -> None:
    """Changes the class of each batch norm that has torch's own forward."""
    for module in stock_batch_norms(model):
        vars(module).setdefault("process_group", None)
        module.__class__ = nn.SyncBatchNorm if has_sync_kernels(device) else SyncBatchNorm


def stock_batch_norms(model: ModelPlan) -> list[BatchNorm]:
    norms = (module for module in model.survey.modules.values() if isinstance(module, BatchNorm))
    return [norm for norm in norms if type(norm).forward in (BatchNorm.forward, nn.SyncBatchNorm.forward)]


def has_sync_kernels(device: torch.device) -> bool:
    return device.type in ("cuda", "xpu")


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: torch.Tensor) -> torch.Tensor:
        total = value.clone()
        dist.all_reduce(total, group=Mesh(current_world()).loss.group)
        return total

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
        return _SumOverRanks.apply(gradient)


class SyncBatchNorm(AnyDimBatchNorm):
    """torch's, in plain operators, for the devices where it has no kernels."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not self.training:
            return super().forward(input)
        return normalize_over_ranks(self, input, _SumOverRanks.apply)


def normalize_over_ranks(norm: BatchNorm, input: torch.Tensor, sum_over_ranks: Callable[..., Any]) -> torch.Tensor:
    values = input.transpose(0, 1).flatten(1).double()
    counts = values.new_full((len(values),), values.shape[1])
    count, total, squares = sum_over_ranks(torch.stack([counts, values.sum(1), values.square().sum(1)]))
    mean = total / count
    variance = squares / count - mean.square()
    if norm.running_mean is not None and norm.running_var is not None and norm.num_batches_tracked is not None:
        with torch.no_grad():
            norm.num_batches_tracked += 1
            rate = 1 / int(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
            norm.running_mean.lerp_(mean.to(norm.running_mean), rate)
            norm.running_var.lerp_((variance * count / (count - 1)).to(norm.running_var), rate)
    shape = (1, -1) + (1,) * (input.dim() - 2)
    output = (input - mean.float().view(shape)) * (variance + norm.eps).rsqrt().float().view(shape)
    if norm.affine:
        output = output * norm.weight.view(shape) + norm.bias.view(shape)
    return output.to(input.dtype)
