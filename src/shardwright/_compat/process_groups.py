"""What `torch.distributed` has no public call for: listing the process groups, and reading a group's timeout."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shardwright._compat.probes import require, require_attributes


def all_groups() -> list[dist.ProcessGroup]:
    """Returns the process groups that this rank is in, the default one included."""
    return list(dist.distributed_c10d._world.pg_map)


def timeout_of(group: dist.ProcessGroup) -> float | None:
    """Returns the shortest timeout of the group's backends in seconds, or None if none tells its own, as with MPI."""
    backends: list[Any] = [group._get_backend(torch.device(device)) for device in group._device_types]
    # `check` tells a backend without options from a torch that has renamed them.
    timeouts = [backend.options._timeout for backend in backends if hasattr(backend, "options")]
    return min(timeouts).total_seconds() if timeouts else None


def check() -> None:
    require(all(isinstance(group, dist.ProcessGroup) for group in all_groups()), "pg_map has the groups as its keys")
    require(not dist.is_initialized() or dist.group.WORLD in all_groups(), "pg_map has the default group")
    require_attributes(dist.ProcessGroup, "_get_backend", "_device_types")
    require_attributes(dist.ProcessGroupGloo, "options")
    options: Any = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    require(isinstance(options._timeout, timedelta), "a backend's options hold its timeout")
