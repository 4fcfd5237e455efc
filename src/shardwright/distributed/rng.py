"""The random streams of Python, NumPy, torch and the device."""

import numbers
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import torch

from shardwright.distributed.control import digest
from shardwright.distributed.world import world_data_rank
from shardwright.errors import ShardwrightError

last_shared: dict[str, Any] = {}  # the streams, when those of a batch group were last known to be equal


def seed(n: int) -> None:
    """Seeds Python, NumPy, torch and the devices, so that each rank has its own reproducible random streams.

    Ranks that share a batch, under `context_parallel` or `tensor_parallel`, share their streams too.

    Args:
        n: A whole number from 0 to 2**63 - 1, the same on all ranks. Rank 0 draws as after `torch.manual_seed(n)`.

    Example:
        sw.seed(0)
    """
    if isinstance(n, bool) or not isinstance(n, numbers.Integral) or not 0 <= int(n) < 2**63:
        raise ShardwrightError(f"seed({n!r}) is not valid.", "Use a whole number from 0 to 2**63 - 1.")
    rank = world_data_rank()
    seed_everything(digest((int(n), rank)) if rank else int(n))
    note_shared()


def seed_everything(value: int) -> None:
    seed_host(value)
    torch.manual_seed(value)


def seed_host(value: int) -> None:
    random.seed(value)
    numpy.random.seed(value % 2**32)
    torch.default_generator.manual_seed(value)


def capture(device: torch.device | None = None) -> dict[str, Any]:
    state = {"python": random.getstate(), "numpy": numpy.random.get_state(), "torch": torch.get_rng_state()}
    if device is not None and device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def restore(state: dict[str, Any], device: torch.device | None = None) -> None:
    random.setstate(state["python"])
    numpy.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device is not None and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


def note_shared(device: torch.device | None = None) -> None:
    """Notes that the ranks of this one's batch group have equal streams now."""
    last_shared.clear()
    last_shared.update(capture(device))


class Streams:
    """A private state of the host's random generators, which replaces the global state inside `drawing()`."""

    def __init__(self, value: int) -> None:
        self.value = value
        self.state: dict[str, Any] | None = None

    @contextmanager
    def drawing(self) -> Iterator[None]:
        outer = capture()
        if self.state:
            restore(self.state)
        else:
            seed_host(self.value)
        try:
            yield
        finally:
            self.state = capture()
            restore(outer)
