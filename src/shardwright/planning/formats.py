"""How a tensor stores its values, and what that allows. Code asks for the property that it needs."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from shardwright.nested import is_dtensor
from shardwright.planning.four_bit import Packing, is_four_bit, is_repacked, is_waiting


@dataclass(frozen=True, kw_only=True)
class TensorFormat:
    name: str
    castable: bool  # `precision` and `dtypes` apply to it
    shardable: bool  # any box of it is a tensor by itself
    moves_itself: bool  # only its own `.to()` can take it to a device, and a weights file cannot fill it
    library_owned: bool  # while it is frozen, its library may repack its bytes, so they are not saved or compared
    packable: bool = False  # it can be sharded as one run of bytes, by an engine that replaces parameters


DENSE = TensorFormat(name="dense", castable=True, shardable=True, moves_itself=False, library_owned=False)
SPARSE = TensorFormat(name="sparse", castable=True, shardable=False, moves_itself=True, library_owned=False)
QUANTIZED = TensorFormat(name="quantized", castable=False, shardable=False, moves_itself=True, library_owned=True)
FOUR_BIT = replace(QUANTIZED, packable=True)
REPACKED = replace(QUANTIZED, name="quantized and repacked by an evaluation on the CPU before prepare()")


def format_of(tensor: Any) -> TensorFormat:
    if is_four_bit(tensor) and (is_waiting(tensor) or tensor.quant_state is not None):
        return REPACKED if is_repacked(tensor) else FOUR_BIT
    if is_dtensor(tensor):
        return FOUR_BIT if isinstance(getattr(tensor, "packing", None), Packing) else DENSE
    if _carries_scales(tensor):
        return QUANTIZED
    return DENSE if tensor.layout == torch.strided else SPARSE


def _carries_scales(tensor: torch.Tensor) -> bool:
    """bitsandbytes keeps them in an attribute of the parameter, and torchao in inner tensors."""
    if type(tensor) in (torch.Tensor, nn.Parameter):
        return tensor.is_quantized
    return any(hasattr(tensor, name) for name in ("quant_state", "SCB", "__tensor_flatten__"))
