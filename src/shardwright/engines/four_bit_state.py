"""Translates state dicts between the bytes of sharded 4-bit weights and the keys that their layers use."""

from collections.abc import Mapping
from typing import Any

import torch

from shardwright.errors import ShardwrightError
from shardwright.nested import is_dtensor
from shardwright.paths import display_path
from shardwright.planning.four_bit import Packing, weight_in_state
from shardwright.planning.tensor_info import TensorInfo


def with_quant_states(state: Mapping[str, Any], items: Mapping[str, Any]) -> dict[str, Any]:
    """Returns gathered values as plain PyTorch's state dict has them. `items` has the record of each parameter."""
    result: dict[str, Any] = {}
    for key, value in state.items():
        info = items.get(key)
        if isinstance(info, TensorInfo) and info.packing:
            result |= info.packing.state_entries(key, value)
        else:
            result[key] = value
    return result


def with_bytes(state: Mapping[str, Any], infos: Mapping[str, TensorInfo]) -> dict[str, Any]:
    """Undoes `with_quant_states`, for loading. `infos` are the model's parameters by key."""
    result = dict(state)
    for key, info in infos.items():
        value = state.get(key)
        if not info.packing or not isinstance(value, torch.Tensor) or is_dtensor(value):
            continue
        weight = weight_in_state(state, key)
        packing = None if weight is None else Packing.of(weight)
        if packing != info.packing:
            raise ShardwrightError(
                f"{display_path(info.path)} is a sharded 4-bit weight ({info.packing}), and load_state_dict() was "
                f"given it {f'as {packing}' if packing else 'without its scales'}.",
                "Pass the state dict of a model that was quantized in the same way, or leave this key out.",
            )
        result[key] = info.packing.to_bytes(weight)
        for name in weight.quant_state.as_dict(packed=True):
            result.pop(f"{key}.{name}", None)
    return result
