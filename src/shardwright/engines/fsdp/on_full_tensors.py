"""Runs any operator on gathered copies of its sharded operands, and writes back those that it edits."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from shardwright._compat import operators
from shardwright._compat.dtensor import shard_of
from shardwright._compat.tensors import version_of
from shardwright.engines.fsdp import tensors
from shardwright.engines.fsdp.tensors import (
    Args,
    Function,
    GatheredTensor,
    Kwargs,
    ShardedTensor,
    Source,
    is_split,
    mark_gathered,
    weight_of,
)
from shardwright.errors import ShardwrightError
from shardwright.nested import map_tensors, tensors_in


def run_on_full_tensors(function: Function, name: str, args: Args, kwargs: Kwargs) -> Any:
    template = operators.TEMPLATES.get(name)
    if template is not None and template < len(args) and isinstance(args[template], ShardedTensor):
        stand_in = shard_of(args[template]).new_empty(()).expand(args[template].shape)
        return function(*args[:template], stand_in, *args[template + 1 :], **kwargs)

    call = _Call(tensors_in((args, kwargs)))
    full_args, full_kwargs = map_tensors((args, kwargs), call.full)
    if name in ("numpy", "__array__") and call.sources:
        array = function(*full_args, **full_kwargs)
        array.flags.writeable = False  # no edit through it could be noticed
        return array
    result = function(*full_args, **full_kwargs)
    call.keep_edits(name, getattr(function, "__module__", None))
    if name in ("data_ptr", "storage") and call.sources and isinstance(args[0], ShardedTensor):
        _keep_alive(args[0], call.sources[0][1])
    return map_tensors(result, call.result)


def _keep_alive(tensor: ShardedTensor, source: Source) -> None:
    """Keeps the copy whose address was asked for, as safetensors does to find tied weights and to write them."""
    if (weight := weight_of(tensor)) and weight.param is tensor:
        weight.keep_until_next_use(source)
    else:
        tensor.addressed = source.full


class _Call:
    """The operands of one function that runs on full tensors."""

    def __init__(self, operands: list[torch.Tensor]) -> None:
        self.in_custom_function = operators.in_custom_function()
        others = [each for each in operands if not isinstance(each, (DTensor, GatheredTensor))]
        self.marks_results = not (others or self.in_custom_function)
        self.device = next((each.device for each in others if each.ndim), None)  # offloaded shards are elsewhere
        self.given: dict[int, torch.Tensor] = {}  # by the operand's id
        self.originals: dict[int, tuple[torch.Tensor, int]] = {}  # by the id of what was given, with its version
        self.sources: list[tuple[torch.Tensor, Source]] = []

    def full(self, operand: torch.Tensor) -> torch.Tensor:
        if id(operand) not in self.given:
            full, source = self._gather(operand)
            if source is not None:
                self.sources.append((full, source))
            self.given[id(operand)], self.originals[id(full)] = full, (operand, version_of(full))
        return self.given[id(operand)]

    def _was_edited(self, full: torch.Tensor) -> bool:
        return version_of(full) != self.originals[id(full)][1]

    def _gather(self, operand: torch.Tensor) -> tuple[torch.Tensor, Source | None]:
        if isinstance(operand, GatheredTensor):
            return tensors.plain(operand), operand.source
        if not isinstance(operand, ShardedTensor):
            return (operand.full_tensor() if isinstance(operand, DTensor) else operand), None
        if not is_split(operand):
            return tensors.full_of(operand, None), None
        weight = weight_of(operand)
        if weight and self.in_custom_function:
            _require_on_device(operand)
            weight.expect_full_gradient()
        source = weight.read() if weight and weight.param is operand else Source(operand)
        if self.device is not None and operand.device == self.device != source.full.device:
            source = Source(operand)
            source.full = source.full.to(self.device)
        return tensors.full_of(operand, source.full), source

    def keep_edits(self, name: str, module: str | None) -> None:
        """`module` is the function's. A collective counts no edits, and an initializer turns gradients off."""
        may_record = name.endswith("_") and torch.is_grad_enabled() and module != torch.nn.init.__name__
        for full, source in self.sources:
            if module == dist.all_reduce.__module__ or self._was_edited(full):
                if may_record and full.requires_grad:
                    raise ShardwrightError(
                        f"{name} edits {source.sharded.shard_layout.path}, or a tensor that is sharded like it, "
                        "in place with gradients on.",
                        "Make the edit under torch.no_grad(), or use the operator that returns a new tensor.",
                    )
                source.write_back()

    def result(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in self.originals:
            # An in-place operator returns its operand, but one such as `.cpu()` must give the full tensor.
            operand, _ = self.originals[id(tensor)]
            if not isinstance(operand, DTensor) or self._was_edited(tensor):
                return operand
        if type(tensor) is not torch.Tensor:
            return tensor
        for full, source in self.sources:
            if tensor.layout == torch.strided and tensor.untyped_storage() is full.untyped_storage():
                return mark_gathered(tensor, source)
        return mark_gathered(tensor) if self.marks_results else tensor


def _require_on_device(param: ShardedTensor) -> None:
    """Autograd cannot take the gradient that a custom Function computes on the device to a leaf on the host."""
    if param.requires_grad and param.device != param.shard_layout.mesh.device:
        raise ShardwrightError(
            f"{param.shard_layout.path} is offloaded, and was passed to a custom autograd Function.",
            "Pass weight.to(model.device) in its place.",
        )
