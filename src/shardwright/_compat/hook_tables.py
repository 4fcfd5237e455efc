"""The tables in which an `nn.Module` keeps its hooks, of every kind."""

from typing import Any

from torch import nn

from shardwright._compat.probes import require

HookTable = dict[int, Any]  # by the id of the hook's handle, in the order of their calls

_NAMES = tuple(name for name, value in vars(nn.Module()).items() if "_hooks" in name and isinstance(value, dict))


def hook_tables(module: nn.Module) -> list[HookTable]:
    """Returns the module's own tables, with those that only mark a hook, as one that takes keywords."""
    attributes = vars(module)
    return [attributes[name] for name in _NAMES if name in attributes]


def check() -> None:
    module = nn.Identity()
    handles = [
        module.register_forward_pre_hook(print, with_kwargs=True),
        module.register_forward_hook(print, always_call=True),
        module.register_state_dict_pre_hook(print),
        module.register_load_state_dict_post_hook(print),
    ]
    keys = {key for table in hook_tables(module) for key in table}
    require(keys == {handle.id for handle in handles}, "a module keeps each hook in a table, under its handle's id")
