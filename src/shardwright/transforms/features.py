"""Synchronized batch norm, activation checkpointing and compilation. None of them changes a key."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from shardwright.distributed.mesh import Mesh
from shardwright.distributed.world import current_world
from shardwright.options import Options
from shardwright.planning.plan import ModelPlan
from shardwright.transforms.dtypes import Override
from shardwright.transforms.recompute import checkpoint_blocks


def apply_features(model: ModelPlan, options: Options, mesh: Mesh) -> None:
    modules = model.survey.by_fqn
    blocks = [modules[key] for key in model.blocks]
    if options.sync_batchnorm and mesh.loss.size > 1:
        for module in modules.values():
            if isinstance(module, _BatchNorm) and type(module).forward in (
                _BatchNorm.forward,
                nn.SyncBatchNorm.forward,
            ):
                vars(module).setdefault("process_group", None)
                module.__class__ = nn.SyncBatchNorm if mesh.device.type in ("cuda", "xpu") else SyncBatchNorm
    if options.activation_checkpointing:
        checkpoint_blocks(model, blocks)
    if options.compile:  # after checkpointing, so that the compiler sees what is recomputed
        for module in blocks or [model.survey.root]:
            _Compiled(module)


class _Compiled(Override):
    """Compiles `forward` alone, so that the engine's hooks around it stay outside the graph."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, "forward")
        self.compiled: Any = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.compiled is None:
            self.compiled = torch.compile(self.__wrapped__)
        return self.compiled(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "compiled": None}


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: torch.Tensor) -> torch.Tensor:
        total = value.clone()
        dist.all_reduce(total, group=Mesh(current_world()).loss.group)
        return total

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
        return _SumOverRanks.apply(gradient)


class SyncBatchNorm(_BatchNorm):
    """torch's, in plain operators, for the devices where it has no kernels."""

    def _check_input_dim(self, input: torch.Tensor) -> None:
        nn.SyncBatchNorm._check_input_dim(self, input)  # type: ignore[arg-type]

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
