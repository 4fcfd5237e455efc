"""What an `Accelerator` remembers for `save_state` and `load_state`, and the private keys in its files."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from shardwright._compat.probes import require

GOOD_STEPS = "_growth_tracker"  # in the state dict of a `GradScaler`
_LISTS = ("_models", "_optimizers", "_schedulers", "_dataloaders", "_custom_objects")
_HOOK_TABLES = ("_save_model_state_pre_hook", "_load_model_state_pre_hook")


@dataclass(frozen=True, kw_only=True)
class Registry:
    """The objects that an accelerator has prepared or been given, each kind in the order of their arrival."""

    models: list[nn.Module]
    optimizers: list[Any]  # accelerate's wrappers
    schedulers: list[Any]
    loaders: list[Any]
    custom_objects: list[Any]
    save_hooks: list[Callable[..., object]]
    load_hooks: list[Callable[..., object]]


def registry_of(accelerator: Any) -> Registry:
    return Registry(
        models=list(accelerator._models),
        optimizers=list(accelerator._optimizers),
        schedulers=list(accelerator._schedulers),
        loaders=list(accelerator._dataloaders),
        custom_objects=list(accelerator._custom_objects),
        save_hooks=list(accelerator._save_model_state_pre_hook.values()),
        load_hooks=list(accelerator._load_model_state_pre_hook.values()),
    )


def good_steps_in(scaler_state: Mapping[str, Any]) -> int:
    """Returns the steps since the loss scale last changed, from the state dict of a `GradScaler`."""
    return scaler_state[GOOD_STEPS]


def check() -> None:
    from accelerate import Accelerator

    # Building an accelerator would start accelerate's shared state, so this one is left blank.
    blank = object.__new__(Accelerator)
    vars(blank).update({name: [] for name in _LISTS})
    vars(blank).update({name: OrderedDict() for name in _HOOK_TABLES})
    require(set(vars(blank)) <= set(Accelerator.__init__.__code__.co_names), "an Accelerator makes these registries")
    custom = nn.Identity()
    blank.register_for_checkpointing(custom)
    blank.register_save_state_pre_hook(print)
    blank.register_load_state_pre_hook(repr)
    found = registry_of(blank)
    require(found.custom_objects == [custom], "an Accelerator lists the objects that are registered for checkpoints")
    require((found.save_hooks, found.load_hooks) == ([print], [repr]), "an Accelerator keeps its hooks in these tables")
