"""What a trace runs in place of code that needs real tensors, or a GPU that is not here."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from shardwright._compat.dispatch import is_memory_access, real_tensors
from shardwright.nested import map_tensors, tensors_in
from shardwright.planning.dtypes import HALVES
from shardwright.planning.plan import ModelPlan
from shardwright.tracing.ghosts import Ghost, Untraceable
from shardwright.transforms.batch_norm import normalize_over_ranks
from shardwright.transforms.override import Override

# An accelerator's autocast runs these in fp32, and the CPU's leaves them alone.
_IN_FP32 = frozenset(
    "layer_norm group_norm softmax log_softmax softplus pow __pow__ __rpow__ rsqrt exp expm1 log log1p log2 log10 "
    "reciprocal sum cumsum norm logsumexp interpolate".split()
)


class LikeAGpu(TorchFunctionMode):
    """Has the CPU keep for the backward pass what a GPU's kernels keep."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention:  # with dropout, the CPU would build the whole matrix of scores
            return function(
                *args[:4],
                **{**kwargs, **dict(zip(("dropout_p", "is_causal"), args[4:], strict=False)), "dropout_p": 0.0},
            )
        if function is F.dropout and kwargs["training"] and kwargs["p"] and not kwargs["inplace"]:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]  # whose mask has one byte an element
        if getattr(function, "__name__", "") in _IN_FP32 and torch.is_autocast_enabled("cpu"):
            args, kwargs = map_tensors((args, kwargs), lambda t: t.float() if t.dtype in HALVES else t)
        return function(*args, **kwargs)


class KnownValues(TorchFunctionMode):
    """Gives real integers to a function whose native code reads them, such as `torch.tensor` of a list of scalars."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return function(*args, **(kwargs or {}))
        except RuntimeError as error:
            if not is_memory_access(error):
                raise
        with real_tensors():
            args, kwargs = map_tensors((args, kwargs or {}), _value_if_integer)
        return function(*args, **kwargs)


def _value_if_integer(tensor: torch.Tensor) -> torch.Tensor:
    value = tensor.known_value() if isinstance(tensor, Ghost) and not tensor.is_floating_point() else None
    return tensor if value is None else value


class SynchronizedAlone(Override):
    """Our synchronized batch norm, without its collective. It keeps more than the kernels of torch's do."""

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        norm: Any = self.module
        return normalize_over_ranks(norm, x, torch.clone) if norm.training else self.__wrapped__(x)


def replace_quantized_layers(model: ModelPlan) -> None:
    for info in model.tensors:
        if info.format.library_owned:
            for owner, name in info.owners:
                if name == "weight" and isinstance(owner, nn.Linear):
                    _QuantizedForward(owner, "forward")


class _QuantizedForward(Override):
    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        layer: Any = self.module
        narrowed = x.to(getattr(layer, "compute_dtype", None) or x.dtype)
        return _Dequantizing.apply(narrowed, layer.out_features).to(x.dtype)


class _Dequantizing(torch.autograd.Function):
    """A product with a weight that is dense only while it is used, and that keeps nothing for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, width: int) -> torch.Tensor:
        ctx.shape = x.shape[-1], width
        return x @ torch.randn(ctx.shape, dtype=x.dtype, device=x.device)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        (gradient,) = gradients
        return gradient @ torch.randn(ctx.shape[::-1], dtype=gradient.dtype, device=gradient.device), None


class Skipped(Override):
    """Takes a module that cannot be traced for one that keeps its first input, and returns a tensor of that shape."""

    def __init__(self, module: nn.Module, as_pair: bool) -> None:
        super().__init__(module, "forward")
        self.as_pair = as_pair

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = [tensor for tensor in tensors_in((args, kwargs)) if tensor.is_floating_point()]
        if not inputs:
            raise Untraceable("it has no input to stand for its output")
        output = _Keeping.apply(inputs[0], *self.module.parameters())
        return (output, None) if self.as_pair else output


class _Keeping(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*tensors)
        return torch.randn_like(tensors[0])

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        wanted = zip(ctx.saved_tensors, ctx.needs_input_grad, strict=True)
        return tuple(torch.randn_like(tensor) if needed else None for tensor, needed in wanted)
