"""Stores the 4-bit weights that are no longer those which the script built, as after a merge. Each is its bytes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from shardwright.checkpoint import records
from shardwright.checkpoint.codec import dtype_named
from shardwright.checkpoint.reader import Checkpoint
from shardwright.checkpoint.state import engines_in
from shardwright.distributed.sharding import Replicated, ShardSpec
from shardwright.engines.base import param_info_of
from shardwright.engines.contents import survey_prepared
from shardwright.errors import ShardwrightError
from shardwright.loading.four_bit import overwrite
from shardwright.log import dtype_text, warn
from shardwright.paths import display_path
from shardwright.planning.four_bit import Packing, is_four_bit, is_repacked, is_waiting
from shardwright.planning.tensor_info import TensorInfo
from shardwright.transforms.wrappers import unwrap


def _weights_of(model: nn.Module) -> dict[str, TensorInfo]:
    found = {}
    for fresh in survey_prepared(unwrap(model)):
        info = param_info_of(fresh.tensor) or fresh
        if fresh.fqns and (info.packing or (is_four_bit(info.tensor) and not is_waiting(info.tensor))):
            found[fresh.fqns[0]] = info
    return found


def _packing_of(info: TensorInfo) -> Packing:
    return info.packing or Packing.of(info.tensor)


def _kind(packing: Packing) -> str:
    """Describes all but the dense dtype, which a merge may widen."""
    return str(replace(packing, dtype=torch.float32))


def changed_weights(model: nn.Module) -> dict[str, TensorInfo]:
    """Returns, by key, those that were written, and those that have taken another's place since `prepare`."""
    engines = engines_in(model)
    if not engines:
        return {}
    # A 4-bit weight's `.to()` gives a new parameter on the same memory, which peft's DoRA puts in its place.
    built = {
        info.tensor.data_ptr()
        for engine in engines
        for info in engine.params
        if is_four_bit(info.tensor) and not (engine.adopter or info.is_rewritten)
    }
    changed = {}
    for key, info in _weights_of(model).items():
        if not info.is_rewritten and (info.packing or info.tensor.data_ptr() in built):
            continue
        if info.packing or not is_repacked(info.tensor):
            changed[key] = info
        else:
            warn(f"save() leaves out {display_path(key)}, which was replaced, and repacked for evaluation on the CPU.")
    return changed


def describe(info: TensorInfo) -> dict[str, str]:
    packing = _packing_of(info)
    return {"kind": _kind(packing), "dtype": dtype_text(packing.dtype)}


def local_bytes(info: TensorInfo) -> tuple[ShardSpec, torch.Tensor]:
    """Returns this rank's part of the weight's bytes, and its spec."""
    if info.packing:
        return info.spec, records.local_shard(info)
    data = _packing_of(info).to_bytes(info.tensor)
    return Replicated.unshared(data.shape), data


def restore(checkpoint: Checkpoint, name: str, stored: dict[str, Any], model: nn.Module) -> Callable[[], None]:
    """Checks and verifies the stored weights, and returns the change that reads them."""
    weights = _weights_of(model) if stored else {}
    for key, entry in stored.items():
        if key not in weights or _kind(_packing_of(weights[key])) != entry["kind"]:
            raise ShardwrightError(
                f"the checkpoint {checkpoint.path} holds {display_path(key)} as a 4-bit weight ({entry['kind']}).",
                "Build and quantize the model as it was when it was saved.",
            )
        whole = Replicated.unshared(torch.Size(checkpoint.shape(f"{name}/{key}")))
        checkpoint.verify(f"{name}/{key}", weights[key].spec if weights[key].packing else whole)

    def change() -> None:
        for key, entry in stored.items():
            info, dtype = weights[key], dtype_named(entry["dtype"])
            if info.packing:
                with info.engine.editing():
                    checkpoint.read_into(records.local_shard(info), f"{name}/{key}", info.spec)
                info.packing = replace(info.packing, dtype=dtype)
            else:
                weight: Any = info.tensor
                overwrite(info, checkpoint.full_tensor(f"{name}/{key}"))
                weight.quant_state.dtype = dtype
            info.is_rewritten = True

    return change
