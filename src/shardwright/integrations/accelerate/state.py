"""Fills in accelerate's shared state from our world, so that its loaders, trackers and collectives agree with us.

The private names of accelerate that we use are here.
"""

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from accelerate import DistributedType, utils
from accelerate.state import AcceleratorState, PartialState

from shardwright.distributed.groups import backends
from shardwright.distributed.world import World
from shardwright.options import Options

_FAMILIES = {"fsdp": DistributedType.FSDP, "deepspeed": DistributedType.DEEPSPEED}
_PRECISIONS = {"bf16": "bf16", "fp16": "fp16"}


def hide_broken_plugin() -> None:
    """accelerate imports Habana's package whenever it looks for a device, and dies with it."""
    if "habana_frameworks.torch" not in sys.modules and importlib.util.find_spec("habana_frameworks"):
        try:
            importlib.import_module("habana_frameworks.torch")
        except Exception:
            sys.modules["habana_frameworks"] = None  # type: ignore[assignment]


def earlier_precision() -> dict[str, str]:
    """As in accelerate, a second `Accelerator()` goes on with the first one's."""
    name = AcceleratorState._shared_state.get("_mixed_precision")
    return {"precision": name} if name in _PRECISIONS else {}


@contextmanager
def plain_start(world: World) -> Iterator[None]:
    """Inside the block accelerate sees our ranks and device, and no engine or precision to set up."""
    AcceleratorState._reset_state()
    PartialState._shared_state.update(
        _cpu=world.device.type == "cpu",
        backend=backends().get(world.device.type, "gloo") if dist.is_initialized() else None,
        debug=utils.parse_flag_from_env("ACCELERATE_DEBUG_MODE"),
        device=world.device,
        distributed_type=_replicated(world),
        fork_launched=utils.parse_flag_from_env("FORK_LAUNCHED"),
        local_process_index=world.local_rank,
        num_processes=world.size,
        process_index=world.rank,
    )
    ours = ("ACCELERATE_USE_", "ACCELERATE_MIXED_PRECISION", "ACCELERATE_DYNAMO_", "ACCELERATE_GRADIENT_ACCUMULATION")
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith(ours)}
    try:
        yield
    finally:
        os.environ.update(hidden)


def _replicated(world: World) -> DistributedType:
    if world.size == 1:
        return DistributedType.NO
    return getattr(DistributedType, f"MULTI_{world.device.type.upper()}", DistributedType.MULTI_GPU)


def publish(state: Any, options: Options, engine: str, world: World, fsdp: Any, deepspeed: Any) -> None:
    """Makes `distributed_type`, `mixed_precision` and the plugins tell the truth."""
    kind = _FAMILIES.get(engine, _replicated(world))
    state._mixed_precision = _PRECISIONS.get(options.precision, "no")
    state.distributed_type = PartialState._shared_state["distributed_type"] = kind
    if engine in _FAMILIES and world.group:  # accelerate's collectives now expect a group, also in one process
        state.backend = PartialState._shared_state["backend"] = backends().get(world.device.type, "gloo")
    if kind is DistributedType.FSDP:
        state.fsdp_plugin = fsdp or utils.FullyShardedDataParallelPlugin(fsdp_version=2, reshard_after_forward=True)
    if kind is DistributedType.DEEPSPEED:
        plugin = state.deepspeed_plugins = deepspeed or utils.DeepSpeedPlugin(zero_stage=options.zero_stage)
        plugin._set_selected(True)
        for name in _PRECISIONS:
            plugin.deepspeed_config.setdefault(name, {})["enabled"] = options.precision == name
        for name in ("optimizer", "scheduler"):  # scripts build their own only if these are absent
            plugin.deepspeed_config.pop(name, None)
