"""The double of a whole model, with a plan of its own, to which the transforms can be applied."""

from collections.abc import Callable
from contextlib import suppress
from copy import copy as shallow_copy
from dataclasses import fields, replace
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from shardwright._compat.layers import COMPILED_CALL
from shardwright._compat.modules import buffer_table, parameter_table
from shardwright._compat.pretrained import is_dispatched
from shardwright.planning.doubles.copies import Doubler
from shardwright.planning.doubles.made_up import LARGE, Maker
from shardwright.planning.plan import ModelPlan
from shardwright.planning.survey import Survey
from shardwright.planning.tensor_info import TensorInfo
from shardwright.planning.walk import is_foreign

SMALL = 1 << 16  # elements of a tensor whose memory does not matter

ChangeSetting = Callable[[str, int], int]  # from an integer attribute's name and value to the double's value


class Double:
    """`plan` has the model's FQNs, and the double's modules and tensors. Equal seeds give equal weights.

    With `portable`, a transformers model gets an attention implementation that runs in fp32 on any device.
    """

    def __init__(
        self,
        model: ModelPlan,
        device: torch.device,
        seed: int = 0,
        portable: bool = False,
        setting: ChangeSetting = lambda name, value: value,
    ) -> None:
        doubler = _FaithfulDoubler(device, seed, _largest_trained(model), setting)
        for stray, weight in model.survey.untied.items():
            doubler.copies[stray] = doubler.copy(weight)
        self.root: nn.Module = doubler.copy(model.survey.root)
        survey = Survey(
            root=self.root,
            modules={path: doubler.copy(module) for path, module in model.survey.modules.items()},
            hidden={path: doubler.copy(module) for path, module in model.survey.hidden.items()},
            tensors=[_info_of_copy(info, doubler) for info in model.tensors],
        )
        self.plan = replace(model, survey=survey, adopted=[], frozen=[], recomputed=(), overlaps=[], warnings=[])
        for module in survey.modules.values():
            module.training = True
            if vars(module).get("gradient_checkpointing") is True:
                vars(module)["gradient_checkpointing"] = False
            if portable and hasattr(type(module), "set_attn_implementation"):
                _use_portable_attention(module)


def _largest_trained(model: ModelPlan) -> int:
    """The elements of the largest weight that gets a gradient. That is dense, and an embedding's may exceed a block."""
    sizes = [param.numel() for block in model.block_modules for param in block.parameters()]
    return min(max([SMALL, *sizes]), LARGE)


def _info_of_copy(info: TensorInfo, doubler: Doubler) -> TensorInfo:
    owners = [(doubler.copy(owner), name) for owner, name in info.owners]
    if owners:  # a quantized layer's copy has other weights than copies of its own
        owner, name = owners[0]
        tensor = {**buffer_table(owner), **parameter_table(owner)}.get(name)
    if not owners or tensor is None:
        tensor = doubler.copy(info.tensor)
    planned = {field.name: getattr(info, field.name) for field in fields(info) if field.init}
    return TensorInfo(**{**planned, "tensor": tensor, "owners": owners, "trains": tensor.requires_grad})


def _use_portable_attention(model: Any) -> None:
    try:
        model.set_attn_implementation("sdpa")
    except ValueError:
        model.set_attn_implementation("eager")


class _FaithfulDoubler(Doubler):
    """Also copies forward hooks and patched methods, with what they close over, and plain objects such as configs."""

    def __init__(self, device: torch.device, seed: int, largest_trained: int, setting: ChangeSetting) -> None:
        super().__init__(device)
        self.maker, self.largest_trained, self.setting = Maker(device, seed), largest_trained, setting

    def copy(self, value: Any) -> Any:
        if id(value) in self.copies or isinstance(value, (nn.Module, torch.Tensor)):
            return super().copy(value)
        if type(value) is FunctionType and value.__closure__:
            return self._closure(value)
        if _is_plain(type(value)) and hasattr(value, "__dict__"):
            copy = self.copies[id(value)] = object.__new__(type(value))
            vars(copy).update({name: self._attribute(name, member) for name, member in vars(value).items()})
            return copy
        return super().copy(value)

    def _closure(self, function: FunctionType) -> FunctionType:
        originals = function.__closure__ or ()
        cells = tuple(CellType() for _ in originals)
        copy = FunctionType(function.__code__, function.__globals__, function.__name__, None, cells)
        self.copies[id(function)] = copy
        copy.__defaults__, copy.__kwdefaults__ = self.copy(function.__defaults__), function.__kwdefaults__
        vars(copy).update(vars(function))
        for cell, original in zip(cells, originals, strict=True):
            with suppress(ValueError):  # it is empty
                cell.cell_contents = self.copy(original.cell_contents)
        return copy

    def _patch(self, module: nn.Module, copy: nn.Module, name: str) -> None:
        if not (is_dispatched(module) or _is_ours(vars(module)[name])):  # accelerate's moves tensors between devices
            vars(copy)[name] = self.copy(vars(module)[name])

    def _hooks(self, module: nn.Module, copy: nn.Module, name: str) -> None:
        if "forward" in name:
            hooks = {key: self.copy(hook) for key, hook in vars(module)[name].items() if not _is_ours(hook)}
            vars(copy)[name].update(hooks)

    def _attribute(self, name: str, value: Any) -> Any:
        if type(value) is int:
            return self.setting(name, value)
        if name == COMPILED_CALL:
            return None
        return shallow_copy(value) if type(value) is set else self.copy(value)

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if not (isinstance(tensor, nn.Parameter) and tensor.is_floating_point()):
            return super()._tensor(tensor)
        trains = tensor.requires_grad and tensor.numel() <= self.largest_trained
        return nn.Parameter(self.maker.tensor(tensor.shape).as_subclass(torch.Tensor), trains)


def _is_plain(kind: type) -> bool:
    """Whether an object of this class is nothing but its attributes."""
    is_special = any(hasattr(kind, name) for name in ("__del__", "__slots__"))
    return kind.__new__ is object.__new__ and not is_special and not is_foreign(kind)


def _is_ours(function: Any) -> bool:
    """Whether an earlier `normalize` has added this hook or patch."""
    while isinstance(function, (partial, MethodType)):
        function = function.func if isinstance(function, partial) else function.__func__
    return str(getattr(function, "__module__", "")).startswith("shardwright.")
