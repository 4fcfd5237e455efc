"""Changes to torch's collectives, for ranks that share one device over gloo. They last until the process ends."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from shardwright._compat.probes import require, require_attributes


def all_gather(tensor: torch.Tensor, size: int, group_name: str) -> torch.Tensor:
    """Gives the result of the functional all-gather, without the coalesced collective that gloo lacks on a device."""
    operators, rows = torch.ops._c10d_functional, torch.atleast_1d(tensor).contiguous()
    gathered = rows.new_empty(size * len(rows), *rows.shape[1:])
    return operators.wait_tensor(operators.all_gather_into_tensor_out(rows, size, group_name, out=gathered))


def reroute_functional_all_gather(device_type: str) -> None:
    """Makes DTensor gather through `all_gather` on this type of device."""

    def all_gather_each(tensors: list[torch.Tensor], size: int, group_name: str) -> list[torch.Tensor]:
        return [all_gather(tensor, size, group_name) for tensor in tensors]

    torch.library.register_kernel("_c10d_functional::all_gather_into_tensor", device_type, all_gather)
    torch.library.register_kernel("_c10d_functional::all_gather_into_tensor_coalesced", device_type, all_gather_each)


def call_before(method: str, guard: Callable[..., None]) -> None:
    """Calls `guard` with the arguments of each call of this method of any process group, before it runs."""
    inner = getattr(dist.ProcessGroup, method)

    def guarded(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        guard(*args, **kwargs)
        return inner(group, *args, **kwargs)

    setattr(dist.ProcessGroup, method, guarded)


def check() -> None:
    operators = torch.ops._c10d_functional
    require_attributes(operators, "wait_tensor", "all_gather_into_tensor_coalesced", "all_gather_into_tensor_out")
    arguments = [argument.name for argument in operators.all_gather_into_tensor.default._schema.arguments]
    require(arguments == ["input", "group_size", "group_name"], "the functional all-gather takes three arguments")
