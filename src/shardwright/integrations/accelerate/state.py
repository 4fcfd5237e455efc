"""Fills in accelerate's shared state from our world, so that its loaders, trackers and collectives agree with us."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from accelerate import DistributedType, PartialState, utils

from shardwright._compat import accelerate_state
from shardwright.distributed.groups import backends
from shardwright.distributed.mesh import MeshDim
from shardwright.distributed.world import World
from shardwright.integrations.accelerate.dummies import as_json
from shardwright.options import Options

_FAMILIES = {"fsdp": DistributedType.FSDP, "deepspeed": DistributedType.DEEPSPEED}
_PRECISIONS = {"bf16": "bf16", "fp16": "fp16"}


class StateAmong:
    """Stands for accelerate's `PartialState`, in a job that has only these ranks."""

    def __init__(self, ranks: MeshDim) -> None:
        self.num_processes, self.process_index = ranks.size, ranks.rank

    def __getattr__(self, name: str) -> Any:
        return getattr(PartialState(), name)


def earlier_precision() -> dict[str, str]:
    """Returns the precision of an earlier `Accelerator()`, which a second one keeps, as in accelerate."""
    name = accelerate_state.mixed_precision()
    return {"precision": name} if name in _PRECISIONS else {}


@contextmanager
def plain_start(world: World) -> Iterator[None]:
    """Inside the block accelerate sees our ranks and device, and no engine or precision to set up."""
    accelerate_state.restart(
        backend=backends().get(world.device.type, "gloo") if dist.is_initialized() else None,
        device=world.device,
        distributed_type=_replicated(world),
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


def publish(accelerator: Any, options: Options, engine: str, world: World, fsdp: Any, deepspeed: Any) -> None:
    """Makes `distributed_type`, `mixed_precision` and the plugins tell the truth."""
    state, kind = accelerator.state, _FAMILIES.get(engine, _replicated(world))
    accelerate_state.set_mixed_precision(_PRECISIONS.get(options.precision, "no"))
    accelerate_state.set_shared("distributed_type", kind)
    if engine in _FAMILIES and world.group:  # accelerate's collectives now expect a group, also in one process
        accelerate_state.set_shared("backend", backends().get(world.device.type, "gloo"))
    if kind is DistributedType.FSDP:
        frees = options.reshard in ("auto", "forward")
        state.fsdp_plugin = fsdp or utils.FullyShardedDataParallelPlugin(fsdp_version=2, reshard_after_forward=frees)
    if kind is DistributedType.DEEPSPEED:
        plugin = state.deepspeed_plugins = deepspeed or _deepspeed_plugin(
            options, accelerator.gradient_accumulation_steps
        )
        accelerate_state.mark_selected(plugin)
        for name in _PRECISIONS:
            plugin.deepspeed_config.setdefault(name, {})["enabled"] = options.precision == name
        for name in ("optimizer", "scheduler"):  # by these a script chooses between its own and a dummy
            if name in options.sections:
                plugin.deepspeed_config.setdefault(name, as_json(options.sections[name].plain))
            else:
                plugin.deepspeed_config.pop(name, None)


def _deepspeed_plugin(options: Options, accumulation_steps: int) -> utils.DeepSpeedPlugin:
    """Returns a plugin that shows our options, since scripts count their steps and skip their own clipping by it."""
    plugin = utils.DeepSpeedPlugin(zero_stage=options.zero_stage)
    step: dict[str, float] = {"gradient_accumulation_steps": accumulation_steps}
    if options.max_grad_norm is not None:
        step["gradient_clipping"] = options.max_grad_norm
    vars(plugin).update(step)
    plugin.deepspeed_config.update(step)
    zero = plugin.deepspeed_config["zero_optimization"]
    for what, is_offloaded in (("optimizer", options.offload is not None), ("param", options.offload == "all")):
        if is_offloaded:
            setattr(plugin, f"offload_{what}_device", "cpu")
            zero.setdefault(f"offload_{what}", {})["device"] = "cpu"
    return plugin
