"""`sync_batchnorm=True`."""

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
    for module in model.survey.modules.values():
        if isinstance(module, BatchNorm) and type(module).forward in (BatchNorm.forward, nn.SyncBatchNorm.forward):
            vars(module).setdefault("process_group", None)
            module.__class__ = nn.SyncBatchNorm if device.type in ("cuda", "xpu") else SyncBatchNorm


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
        values = input.transpose(0, 1).flatten(1).double()
        counts = values.new_full((len(values),), values.shape[1])
        count, total, squares = _SumOverRanks.apply(torch.stack([counts, values.sum(1), values.square().sum(1)]))
        mean = total / count
        variance = squares / count - mean.square()
        if self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None:
            with torch.no_grad():
                self.num_batches_tracked += 1
                rate = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
                self.running_mean.lerp_(mean.to(self.running_mean), rate)
                self.running_var.lerp_((variance * count / (count - 1)).to(self.running_var), rate)
        shape = (1, -1) + (1,) * (input.dim() - 2)
        output = (input - mean.float().view(shape)) * (variance + self.eps).rsqrt().float().view(shape)
        if self.affine:
            output = output * self.weight.view(shape) + self.bias.view(shape)
        return output.to(input.dtype)
