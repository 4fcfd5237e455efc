"""How a double computes: in fp32, with nothing left to chance, and without copying a large weight."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from shardwright._compat.compiler import compiler_is_imported
from shardwright._compat.dispatch import DispatchMode, Operator, is_faking, with_argument
from shardwright.distributed import rng
from shardwright.planning.doubles.made_up import correlate
from shardwright.planning.doubles.model import SMALL
from shardwright.planning.dtypes import HALVES

aten = torch.ops.aten
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
_UNIFORM = 0.75  # what each uniform draw gives: above the usual chances of dropping a layer, and below 1


@contextmanager
def running(device: torch.device, arithmetic: "Arithmetic | None" = None) -> Iterator[None]:
    """Computes gradients whatever the caller's modes are, and leaves the random streams as they were."""
    with ExitStack() as stack:
        stack.callback(rng.restore, rng.capture(device), device)
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        if compiler_is_imported():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(arithmetic or Arithmetic())
        yield


class Arithmetic(DispatchMode):
    """Takes from each operator what would make two right runs differ by more than fp32's rounding."""

    def __torch_dispatch__(self, operator: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_faking():  # as a DTensor works out the shape of its result
            return operator(*args, **(kwargs or {}))
        if any(kind is not torch.Tensor and kind is not torch.nn.Parameter for kind in types):
            return NotImplemented  # a DTensor, whose operators on local tensors then come here
        return self.run(operator, args, kwargs or {})

    def run(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        if kwargs.get("dtype") in HALVES:
            kwargs = {**kwargs, "dtype": torch.float32}
        if operator in _PRODUCTS and all(each.dtype == torch.float32 for each in args):
            return _product(operator, args, kwargs)
        if operator is aten.embedding.default and _overlaps(args[0]):
            return args[0][args[1]].contiguous()
        if torch.Tag.nondeterministic_seeded in operator.tags:
            return _without_chance(operator, args, kwargs)
        try:
            return operator(*args, **kwargs)
        except RuntimeError:
            if not any(map(_overlaps, args)):
                raise
        return operator(*(each.contiguous() if _overlaps(each) else each for each in args), **kwargs)


def _overlaps(value: Any) -> bool:
    """Whether it is a made-up weight, whose elements share memory. It can be neither flattened nor written to."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or 0 in value.stride():
        return False
    return value.numel() * value.element_size() > value.untyped_storage().nbytes()


def _product(operator: Operator, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
    *bias, left, right = args
    if right.stride() == (1, 1) and right.numel() > SMALL and left.numel() and not kwargs:
        product = correlate(left, right.T)
        return product + bias[0] if bias else product
    if max(left.numel(), right.numel(), left.shape[:-1].numel() * right.shape[-1]) > SMALL:
        return operator(*args, **kwargs)
    return operator(*(each.double() for each in args), **kwargs).float()  # since fp32 may stand for TF32


def _without_chance(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """Dropout keeps every element, and noise has one value."""
    if operator is aten.native_dropout.default:
        scale = 1 / (1 - args[1]) if args[1] < 1 else 0
        return args[0] * scale, torch.ones_like(args[0], dtype=torch.bool)
    args, kwargs = with_argument(operator, args, kwargs, "dropout_p", 0.0)
    args, kwargs = with_argument(operator, args, kwargs, "generator", None)  # which may be the script's
    result, family = operator(*args, **kwargs), operator.overloadpacket
    if family in (aten.bernoulli, aten.bernoulli_, aten.exponential_):
        return result.fill_(1)
    if family in (aten.rand, aten.rand_like):
        return result.fill_(_UNIFORM)
    if family is aten.uniform_:
        low, high = args[1] if len(args) > 1 else 0, args[2] if len(args) > 2 else 1
        return result.fill_(low + _UNIFORM * (high - low))
    if family is aten.normal and isinstance(args[0], torch.Tensor):
        return result.copy_(args[0])
    if family in (aten.randn, aten.randn_like, aten.normal, aten.normal_):
        return result.fill_(0.5)
    return result
