"""What transformers and accelerate note on a model. A model of another library has none of it."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import nn

from shardwright._compat.probes import require_attributes

INIT_WEIGHTS = "_init_weights"  # the method by which a model initializes any one of its submodules
CONFIG_CLASS = "_class_name"  # the key under which a diffusers config names its model's class
KERNEL_TABLE = "_kernel_funcs"  # functions that a hub kernel may replace, each held as a module without weights
ATTENTION_IMPLEMENTATION = "_attn_implementation_internal"  # where a config of transformers keeps that choice
ADAPT_LAYER = "_create_and_replace"  # the method by which a peft tuner gives one layer, `target`, a new adapter


def _declared(module: nn.Module, name: str) -> list[str]:
    """Reads the instance and its class, so that no `__getattr__` of a wrapper answers for another module."""
    names = vars(module).get(name) or getattr(type(module), name, None)
    return list(names) if isinstance(names, (list, tuple, set, frozenset)) else []


def no_split_classes(module: nn.Module) -> list[str]:
    """Returns the names of the classes that the model wants kept on one device, which are its blocks."""
    return _declared(module, "_no_split_modules")


def fp32_modules(module: nn.Module) -> list[str]:
    """Returns the names of the submodules that the model wants kept in fp32."""
    return [*_declared(module, "_keep_in_fp32_modules"), *_declared(module, "_keep_in_fp32_modules_strict")]


def obsolete_key_patterns(model: nn.Module) -> list[str]:
    """Returns regular expressions for the keys that `from_pretrained` passes over in a file."""
    return _declared(model, "_keys_to_ignore_on_load_unexpected")


def unsaved_keys(model: nn.Module) -> list[str]:
    """Returns the keys that `save_pretrained` leaves out."""
    return _declared(model, "_keys_to_ignore_on_save")


def has_added_adapter(model: nn.Module) -> bool:
    """Whether transformers' or diffusers' own `add_adapter` or `load_adapter` has put an adapter into the model."""
    return bool(vars(model).get("_hf_peft_config_loaded") and vars(model).get("peft_config"))


def to_original_keys(model: nn.Module, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Renames, splits and joins tensors of a transformers model as its `save_pretrained` does."""
    return import_module("transformers.core_model_loading").revert_weight_conversion(model, state)


def replace_checkpoint_function(module: nn.Module, function: Callable[..., Any]) -> None:
    """Has a module whose gradient checkpointing is on call `function` in place of torch's `checkpoint`."""
    if "_gradient_checkpointing_func" in vars(module):
        vars(module)["_gradient_checkpointing_func"] = function


def is_dispatched(module: nn.Module) -> bool:
    """Whether a device map has hooked the module, to move its inputs."""
    return "_hf_hook" in vars(module)


def is_offloaded(module: nn.Module) -> bool:
    """Whether a device map keeps the module's parameters on the CPU or the disk."""
    return getattr(vars(module).get("_hf_hook"), "offload", False)


def check() -> None:
    if modeling := sys.modules.get("transformers.modeling_utils"):
        names = ("_no_split_modules", "_keep_in_fp32_modules", "_keys_to_ignore_on_load_unexpected", INIT_WEIGHTS)
        require_attributes(modeling.PreTrainedModel, *names, "_keys_to_ignore_on_save", "_hf_peft_config_loaded")
    if tuners := sys.modules.get("peft.tuners.tuners_utils"):
        require_attributes(tuners.BaseTuner, ADAPT_LAYER)
    if hooks := sys.modules.get("accelerate.hooks"):
        require_attributes(hooks.add_hook_to_module(nn.Identity(), hooks.ModelHook()), "_hf_hook")
