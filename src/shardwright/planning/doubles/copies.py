"""Copies modules, with made-up fp32 weights in place of their own."""

from collections import OrderedDict
from collections.abc import Collection
from copy import copy as shallow_copy
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn

from shardwright._compat.modules import child_table, parameter_table
from shardwright.planning.doubles.made_up import LARGE, Maker
from shardwright.planning.four_bit import is_four_bit

_LONGEST_ENTERED = 1 << 12  # a longer list or dict holds data
_OURS = "_shardwright"  # begins the name of each attribute that a transform adds


def is_quantized(layer: nn.Module) -> bool:
    weights = layer.parameters(recurse=False)
    return isinstance(layer, nn.Linear) and any(is_four_bit(each) or not each.is_floating_point() for each in weights)


class Doubler:
    """Copies modules. Of each list of `blocks` it keeps the first `depth`, or all if that is None.

    A copy on the meta device cannot run, and is there to be copied again. Its buffers keep their values, on the CPU.
    """

    def __init__(self, device: torch.device, blocks: Collection[nn.Module] = (), depth: int | None = None) -> None:
        self.device, self.blocks, self.depth = device, set(blocks), depth
        self.copies: dict[int, Any] = {}
        self.maker = Maker(device)

    def copy(self, value: Any) -> Any:
        if id(value) not in self.copies:
            if isinstance(value, nn.Module):
                return self._module(value)
            if isinstance(value, torch.Tensor):
                self.copies[id(value)] = self._tensor(value)
            elif type(value) in (list, dict, OrderedDict) and len(value) <= _LONGEST_ENTERED:
                return self._container(value)
            elif type(value) is tuple and len(value) <= _LONGEST_ENTERED:
                return tuple(map(self.copy, value))
            elif isinstance(value, MethodType):
                return MethodType(self.copy(value.__func__), self.copy(value.__self__))
            elif type(value) is partial:
                return partial(self.copy(value.func), *self.copy(value.args), **self.copy(value.keywords))
        return self.copies.get(id(value), value)

    def _container(self, value: Any) -> Any:
        copy = self.copies[id(value)] = type(value)()
        if isinstance(value, list):
            copy.extend(map(self.copy, value))
        else:
            copy.update({key: self.copy(member) for key, member in value.items()})
        return copy

    def _module(self, module: Any) -> nn.Module:
        if is_quantized(module):
            dense = nn.Linear(module.in_features, module.out_features, module.bias is not None, device="meta")
            for name, param in list(dense.named_parameters()):
                parameter_table(dense)[name] = self._tensor(param.requires_grad_(False))
            self.copies[id(module)] = dense
            return dense
        kind = type(module)
        copy = self.copies[id(module)] = object.__new__(kind)
        nn.Module.__init__(copy)
        for name, value in vars(module).items():
            if value is child_table(module):
                child_table(copy).update({key: self.copy(child) for key, child in self._children(module)})
            elif callable(value) and callable(getattr(kind, name, None)):
                self._patch(module, copy, name)
            elif name in vars(copy) and "hook" in name:
                self._hooks(module, copy, name)
            elif not name.startswith(_OURS):
                vars(copy)[name] = self._attribute(name, value)
        return copy

    def _patch(self, module: nn.Module, copy: nn.Module, name: str) -> None:
        """Leaves a patched method out, since it may refer to the model itself or to what the script keeps."""

    def _hooks(self, module: nn.Module, copy: nn.Module, name: str) -> None:
        """Leaves a table of hooks empty, for the same reason."""

    def _attribute(self, name: str, value: Any) -> Any:
        if name == "config":  # in which a classifier notes what kind of labels it has seen
            return shallow_copy(value)
        return set(value) if type(value) is set else self.copy(value)

    def _children(self, module: nn.Module) -> list[tuple[str, nn.Module | None]]:
        children = list(child_table(module).items())
        is_list = isinstance(module, (nn.ModuleList, nn.Sequential))
        return children[: self.depth] if is_list and self.blocks.issuperset(module.children()) else children

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, nn.Parameter) and tensor.is_floating_point():
            trains = tensor.requires_grad and tensor.numel() <= LARGE
            return nn.Parameter(self.maker.tensor(tensor.shape), trains)
        if not tensor.is_meta:
            dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
            return tensor.detach().to("cpu" if self.device.type == "meta" else self.device, dtype, copy=True)
        if tensor.is_floating_point():
            return self.maker.tensor(tensor.shape)
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=self.device)
