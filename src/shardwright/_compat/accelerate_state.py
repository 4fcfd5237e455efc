"""The state that accelerate keeps to itself, and that our `Accelerator` has to fill in.

`PartialState` (the ranks and the device) and `AcceleratorState` (a copy of that, with the precision and the plugins)
each keep the attributes of all their instances in one dict. A write under a name that accelerate no longer reads would
be silent, so `check` reads each back through accelerate's public names.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import Accelerator, DistributedType, utils
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.state import AcceleratorState, PartialState

from shardwright._compat.probes import names_used_by, require

_PREPARED = ("_models", "_optimizers", "_schedulers", "_dataloaders")


def restart(
    *,
    backend: str | None,
    device: torch.device,
    distributed_type: DistributedType,
    local_process_index: int,
    num_processes: int,
    process_index: int,
) -> None:
    """Forgets any earlier `Accelerator`. The next one takes these ranks and this device, and starts no group."""
    AcceleratorState._reset_state()
    PartialState._shared_state.update(
        _cpu=device.type == "cpu",
        backend=backend,
        debug=utils.parse_flag_from_env("ACCELERATE_DEBUG_MODE"),
        device=device,
        distributed_type=distributed_type,
        fork_launched=utils.parse_flag_from_env("FORK_LAUNCHED"),
        local_process_index=local_process_index,
        num_processes=num_processes,
        process_index=process_index,
    )


def set_shared(name: str, value: object) -> None:
    """Sets an attribute that both states have."""
    AcceleratorState._shared_state[name] = PartialState._shared_state[name] = value


def mixed_precision() -> str | None:
    """Returns the precision of the latest `Accelerator`, or None if there has been none."""
    return AcceleratorState._shared_state.get("_mixed_precision")


def set_mixed_precision(name: str) -> None:
    AcceleratorState._shared_state["_mixed_precision"] = name


def mark_selected(plugin: utils.DeepSpeedPlugin) -> None:
    """Makes it the active plugin. Its own `select` would also have transformers build models under `zero.Init`."""
    plugin._set_selected(True)


def mark_prepared(loader_or_scheduler: Any) -> None:
    """Keeps accelerate from wrapping it a second time."""
    loader_or_scheduler._is_accelerate_prepared = True


def set_step_was_skipped(optimizer: AcceleratedOptimizer, skipped: bool) -> None:
    """Tells accelerate's schedulers whether to stay where they are."""
    optimizer._is_overflow = skipped


def models_of(accelerator: Accelerator) -> list[torch.nn.Module]:
    """Returns the accelerator's own list of its prepared models."""
    return accelerator._models


def optimizers_of(accelerator: Accelerator) -> list[AcceleratedOptimizer]:
    """Returns the accelerator's own list of its prepared optimizers."""
    return accelerator._optimizers


def schedulers_of(accelerator: Accelerator) -> list[Any]:
    """Returns the accelerator's own list of its prepared schedulers."""
    return accelerator._schedulers


def forget_prepared(accelerator: Accelerator) -> None:
    vars(accelerator).update({name: [] for name in _PREPARED})


@contextmanager
def states_set_aside() -> Iterator[None]:
    """Empties both states for the block, and then puts back what they held."""
    saved = [(state, dict(state)) for state in (PartialState._shared_state, AcceleratorState._shared_state)]
    for state, _ in saved:
        state.clear()
    try:
        yield
    finally:
        for state, contents in saved:
            state.clear()
            state.update(contents)


def check() -> None:
    with states_set_aside():
        restart(
            backend=None,
            device=torch.device("cpu"),
            distributed_type=DistributedType.NO,
            local_process_index=1,
            num_processes=5,
            process_index=3,
        )
        ranks = PartialState()
        found = (ranks.local_process_index, ranks.num_processes, ranks.process_index)
        require(found == (1, 5, 3), "PartialState takes its ranks from its shared dict")
        set_shared("distributed_type", DistributedType.MULTI_CPU)
        set_mixed_precision("bf16")
        state = AcceleratorState()
        require(state.distributed_type is DistributedType.MULTI_CPU, "AcceleratorState reads its shared dict")
        require(state.mixed_precision == "bf16", "AcceleratorState keeps its precision in _mixed_precision")

    # Constructing these would change accelerate's global state, or need DeepSpeed.
    optimizer, plugin = object.__new__(AcceleratedOptimizer), object.__new__(utils.DeepSpeedPlugin)
    set_step_was_skipped(optimizer, True)
    require(optimizer.step_was_skipped, "an optimizer's step_was_skipped is its _is_overflow")
    mark_selected(plugin)
    require(plugin.selected, "_set_selected selects a DeepSpeed plugin")
    require(set(_PREPARED) <= set(names_used_by(Accelerator.free_memory)), f"an Accelerator keeps {_PREPARED}")
    marks = Accelerator.prepare_scheduler.__code__.co_consts
    require("_is_accelerate_prepared" in marks, "an Accelerator knows what it has prepared by _is_accelerate_prepared")
