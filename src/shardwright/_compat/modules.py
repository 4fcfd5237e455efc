"""The tables in which an `nn.Module` keeps what is registered on it.

Unlike `named_parameters()` and `setattr`, they show entries that are None and run none of the user's code.
"""

from collections.abc import Callable, MutableMapping
from operator import attrgetter

import torch
from torch import nn

from shardwright._compat.probes import require

TensorTable = dict[str, torch.Tensor | None]

parameter_table: Callable[[nn.Module], TensorTable] = attrgetter("_parameters")
buffer_table: Callable[[nn.Module], TensorTable] = attrgetter("_buffers")
child_table: Callable[[nn.Module], dict[str, nn.Module | None]] = attrgetter("_modules")
non_persistent_names: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")

TABLES = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
FORWARD_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")


def replace_parameter_table(module: nn.Module, table: MutableMapping[str, torch.Tensor | None]) -> None:
    """Reading a parameter as an attribute then indexes `table`, and `parameters()` goes through its `items()`."""
    vars(module)["_parameters"] = table


def put_tensor(module: nn.Module, name: str, tensor: torch.Tensor) -> None:
    """Replaces a registered parameter or buffer, whichever the name is."""
    table = parameter_table(module) if name in parameter_table(module) else buffer_table(module)
    table[name] = tensor


def check() -> None:
    module, param, child = nn.Module(), nn.Parameter(torch.empty(0, device="meta")), nn.Identity()
    module.register_buffer("cache", None, persistent=False)
    parameter_table(module)["weight"], child_table(module)["child"] = param, child
    put_tensor(module, "cache", param.detach())
    require(module.weight is param and module.child is child, "a module reads its members from its tables")
    require(module.cache is buffer_table(module)["cache"], "a module reads its buffers from its table")
    require(list(module.state_dict()) == ["weight"], "a state dict follows the tables")
    require(non_persistent_names(module) == {"cache"}, "a module lists its non-persistent buffers")
    module.register_forward_pre_hook(print)
    module.register_forward_hook(print)
    require(all(print in vars(module)[name].values() for name in FORWARD_HOOK_TABLES), "hooks lie in these tables")
