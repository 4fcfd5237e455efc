"""Synchronized batch norm, activation checkpointing and compilation. None of them changes a key."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from shardwright.normalization.islands import Override
from shardwright.options import Options
from shardwright.planning.plan import ModelPlan
from shardwright.runtime.world import World, world


def apply_features(model: ModelPlan, options: Options, here: World) -> None:
    modules = model.survey.by_key
    blocks = [modules[key] for key in model.blocks]
    if options.sync_batchnorm and here.size > 1:
        for module in modules.values():
            if isinstance(module, _BatchNorm) and type(module).forward in (
                _BatchNorm.forward,
                nn.SyncBatchNorm.forward,
            ):
                vars(module).setdefault("process_group", None)
                module.__class__ = nn.SyncBatchNorm if here.device.type in ("cuda", "xpu") else SyncBatchNorm
    if options.activation_checkpointing:
        _checkpoint(model, blocks)
    if options.compile:  # after checkpointing, so that the compiler sees what is recomputed
        for module in blocks or [model.survey.root]:
            _Compiled(module)


def _checkpoint(model: ModelPlan, blocks: list[nn.Module]) -> None:
    for module in model.survey.modules.values():
        # A transformers block must also stop filling its cache, or the recomputation would fill it twice.
        if getattr(type(module), "supports_gradient_checkpointing", False) and not _checkpoints_itself(module):
            enable = getattr(module, "activation_checkpointing_enable", None) or module.gradient_checkpointing_enable
            enable({"use_reentrant": False})  # type: ignore[operator]
    for block in blocks:
        if not _checkpoints_itself(block) and not isinstance(vars(block).get("forward"), _Checkpointed):
            _Checkpointed(block, "forward")


def _checkpoints_itself(module: nn.Module) -> bool:
    names = ("gradient_checkpointing", "activation_checkpointing")
    return any(vars(inner).get(name) is True for inner in module.modules() for name in names)


class _Checkpointed(Override):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        from torch.utils.checkpoint import checkpoint

        if not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        norms = [inner for inner in self.module.modules() if isinstance(inner, _BatchNorm) and inner.training]
        guard: Any = {"context_fn": lambda: (nullcontext(), _statistics_kept(norms))} if norms else {}
        return checkpoint(lambda *a: self.__wrapped__(*a, **kwargs), *args, use_reentrant=False, **guard)


@contextmanager
def _statistics_kept(norms: list[_BatchNorm]) -> Iterator[None]:
    """A recomputed batch must not count twice."""
    before = [dict(norm._buffers) for norm in norms]
    for norm in norms:
        norm._buffers.update({name: buffer.clone() for name, buffer in norm._buffers.items() if buffer is not None})
    try:
        yield
    finally:
        for norm, buffers in zip(norms, before, strict=True):
            norm._buffers.update(buffers)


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
        dist.all_reduce(total, group=world().group)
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
