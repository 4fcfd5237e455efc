"""What transformers and accelerate note on a model. A model of another library has none of it."""

import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from shardwright._compat.probes import require_attributes

INIT_WEIGHTS = "_init_weights"  # the method by which a model initializes any one of its submodules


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
        require_attributes(modeling.PreTrainedModel, *names)
    if hooks := sys.modules.get("accelerate.hooks"):
        require_attributes(hooks.add_hook_to_module(nn.Identity(), hooks.ModelHook()), "_hf_hook")
