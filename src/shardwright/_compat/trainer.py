"""The private methods and attributes of transformers' `Trainer` and `TrainingArguments` that we override or set.

An override under a name that Trainer no longer calls would be silent, so `check` finds each name in its caller.
"""

import inspect
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from accelerate.state import AcceleratorState, PartialState
from torch import nn
from transformers import Trainer, TrainingArguments

from shardwright._compat.probes import names_used_by, require

MOVE_MODEL = "_move_model_to_device"
COUNT_ITEMS = "_get_num_items_in_batch"
LEARNING_RATE = "_get_learning_rate"
WRITE_MODEL = "_save"
SAVE_CHECKPOINT = "_save_checkpoint"
SAVE_OPTIMIZER = "_save_optimizer_and_scheduler"
SAVE_SCALER = "_save_scaler"
LOAD_WEIGHTS = "_load_from_checkpoint"
LOAD_OPTIMIZER = "_load_optimizer_and_scheduler"
LOAD_SCALER = "_load_scaler"
LOAD_RNG = "_load_rng_state"
LOAD_BEST = "_load_best_model"
# Older releases lack this one, and always leave the norm to the accelerator.
HAS_MIXED_GRADS = "_has_mixed_mesh_grads"

# For each method, its first parameters and a method that calls it.
_METHODS = {
    MOVE_MODEL: (("model", "device"), "__init__"),
    COUNT_ITEMS: (("batch_samples", "device"), "prediction_step"),
    LEARNING_RATE: ((), "_run_epoch"),
    WRITE_MODEL: (("output_dir", "state_dict"), "save_model"),
    SAVE_CHECKPOINT: (("model", "trial"), "_maybe_log_save_evaluate"),
    SAVE_OPTIMIZER: (("output_dir",), SAVE_CHECKPOINT),
    SAVE_SCALER: (("output_dir",), SAVE_CHECKPOINT),
    LOAD_WEIGHTS: (("resume_from_checkpoint",), "train"),
    LOAD_OPTIMIZER: (("checkpoint",), "_prepare_for_training"),
    LOAD_SCALER: (("checkpoint",), "_prepare_for_training"),
    LOAD_RNG: (("checkpoint",), "_run_epoch"),
    LOAD_BEST: ((), "_finalize_training"),
    "save_model": (("output_dir", "_internal_call"), SAVE_CHECKPOINT),
    "create_accelerator_and_postprocess": ((), "__init__"),
}


def is_internal_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether Trainer itself called `save_model`, given the arguments after `output_dir`."""
    return bool(args[0] if args else kwargs.get("_internal_call"))


def set_device(arguments: TrainingArguments, device: torch.device) -> None:
    """Makes `device`, `n_gpu`, `world_size` and `should_save` follow this device and accelerate's present state."""
    vars(arguments).update(_setup_devices=device, _n_gpu=int(device.type != "cpu"), distributed_state=PartialState())


def choose_devices_with(choose: Callable[[TrainingArguments], torch.device]) -> None:
    """Has every `TrainingArguments` from now on call `choose`, in place of starting a process group of its own."""
    chosen = cached_property(choose)
    chosen.__set_name__(TrainingArguments, "_setup_devices")
    TrainingArguments._setup_devices = chosen


def mark_scheduler_as_built(trainer: Trainer) -> None:
    """Has the next `train()` build a new scheduler, as it does unless the script gave one."""
    trainer._created_lr_scheduler = True


def set_class_name(model: nn.Module, name: str) -> None:
    """Sets the name from which Trainer learns whether smoothed labels are shifted."""
    vars(model)["_get_name"] = partial(str, name)


def accelerate_sees(ranks: int, device: torch.device) -> bool:
    """Whether accelerate's state has this many ranks and this device. Constructing a state to ask would start one."""
    state = PartialState._shared_state
    return (state.get("num_processes"), state.get("device")) == (ranks, device)


def remember_states() -> Callable[[], None]:
    """Returns a function that puts accelerate's shared state back as it is now. A new `TrainingArguments` resets it."""
    saved = [(state, dict(state)) for state in (PartialState._shared_state, AcceleratorState._shared_state)]

    def restore() -> None:
        for state, contents in saved:
            state.clear()
            state.update(contents)

    return restore


def check() -> None:
    for name, (parameters, caller) in _METHODS.items():
        require(hasattr(Trainer, name) and hasattr(Trainer, caller), f"Trainer has {name} and {caller}")
        found = tuple(inspect.signature(getattr(Trainer, name)).parameters)[1:]
        require(found[: len(parameters)] == parameters, f"Trainer.{name} takes {parameters}")
        require(name in names_used_by(getattr(Trainer, caller)), f"Trainer.{caller} calls {name}")
    require("_created_lr_scheduler" in names_used_by(Trainer.create_scheduler), "Trainer notes its own scheduler")
    builds = names_used_by(Trainer.create_accelerator_and_postprocess)
    require("Accelerator" in builds, "Trainer builds its accelerator from the global name Accelerator")
    devices = inspect.getattr_static(TrainingArguments, "_setup_devices", None)
    require(isinstance(devices, cached_property), "TrainingArguments keeps its device in _setup_devices")
    n_gpu = inspect.getattr_static(TrainingArguments, "n_gpu").fget
    require("_n_gpu" in names_used_by(n_gpu), "TrainingArguments keeps its device count in _n_gpu")
