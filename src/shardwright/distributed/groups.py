"""Starts or adopts the process group."""

import atexit
import json
import os
import socket
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from shardwright._compat.process_groups import timeout_of
from shardwright.distributed import addresses, ending, interface, status_store
from shardwright.distributed.control import ControlChannel
from shardwright.distributed.launcher import Launch
from shardwright.distributed.monitor import Monitor
from shardwright.distributed.stalls import RankStatus
from shardwright.distributed.store import connect, host_of, roll_call
from shardwright.errors import ShardwrightError
from shardwright.log import warn

_timed: "weakref.WeakSet[dist.ProcessGroup]" = weakref.WeakSet()  # the groups that follow `timeout`


def start_alone(device_type: str, timeout: float) -> None:
    """Starts a default group of one rank."""
    _init(backend_for(device_type), dist.HashStore(), Launch(), timeout)


def start_group(launch: Launch, timeout: float, device_type_of: Callable[[list[str]], str]) -> list[str]:
    """Starts the default group, and returns each rank's host name.

    `device_type_of` is given those names, and returns what this rank means to use, or "" if it has no device.
    """
    store = connect(launch, timeout)
    hosts = _introduce_nodes(dist.PrefixStore("shardwright/nodes", store), launch, launch.address, timeout)
    roll = dist.PrefixStore("shardwright/roll", store)
    kinds = roll_call(roll, launch.rank, launch.size, timeout, device_type_of(hosts))
    # Ranks that disagree start with gloo alone, over which `World` tells them all what is wrong.
    _init(backend_for(kinds[0]) if kinds[0] and len(set(kinds)) == 1 else "gloo", store, launch, timeout)
    return hosts


def adopt_group(launch: Launch, timeout: float) -> list[str]:
    """Gets ready to add gloo groups to the script's own default group, and returns each rank's host name."""
    if launch.size == 1:
        return [socket.gethostname()]
    store = _unused_keys("adoptions")
    return _introduce_nodes(store, launch, host_of(store) or os.environ.get("MASTER_ADDR", ""), timeout)


def _introduce_nodes(store: dist.Store, launch: Launch, master: str, timeout: float) -> list[str]:
    mine = json.dumps([socket.gethostname(), addresses.source_towards(master) if master else ""])
    nodes = [interface.Node(*json.loads(each)) for each in roll_call(store, launch.rank, launch.size, timeout, mine)]
    interface.choose_interface(store, launch.rank, nodes)
    return [node.host for node in nodes]


def _init(backend: str, store: dist.Store, launch: Launch, timeout: float) -> None:
    with _naming_the_interface():
        dist.init_process_group(
            backend, store=store, rank=launch.rank, world_size=launch.size, timeout=timedelta(seconds=timeout)
        )
    ending.destroy_at_exit()


@contextmanager
def _naming_the_interface() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        raise ShardwrightError(
            f"gloo could not connect the ranks ({error}).", "If no other rank has failed:", interface.ADVICE
        ) from error


def _default_group() -> dist.ProcessGroup:
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def _unused_keys(purpose: str) -> dist.Store:
    """Returns the default group's store under a new prefix, which is the same on all ranks."""
    store = _default_group().get_group_store()
    number = store.add(f"shardwright/{purpose}/{dist.get_rank()}", 1)
    return dist.PrefixStore(f"shardwright/{purpose}-{number}", store)


def connect_devices(group: dist.ProcessGroup, device: torch.device) -> None:
    """Runs one barrier. NCCL connects and allocates at its first collective, which would be at peak memory."""
    try:
        dist.barrier(group, device_ids=[device.index])
    except RuntimeError as error:
        raise ShardwrightError(
            f"the first collective on {device} failed ({error}).",
            "If no other rank has failed, run with NCCL_DEBUG=INFO for the cause. "
            "On several nodes, set NCCL_SOCKET_IFNAME to the interface that reaches the others.",
        ) from error


def _let_workers_finish() -> None:
    """Waits for gloo's threads, which free finished tensors under the GIL and abort a Python that is shutting down."""
    time.sleep(0.1)


def backend_for(device_type: str) -> str:
    """Returns the backend string for a device type. Offload and gathered metrics need the CPU in the group too."""
    if device_type == "cpu":
        return "gloo"
    backend = dist.Backend.default_device_backend_map.get(device_type, "gloo")
    return "gloo" if backend == "gloo" else f"cpu:gloo,{device_type}:{backend}"


def default_group_serves(device_type: str) -> bool:
    """Whether engines can use the default group. If no backend was named, it claims gloo unless it has NCCL."""
    backend = backends().get(device_type)
    return backend is not None and (dist.get_backend() != dist.Backend.UNDEFINED or backend in ("gloo", "nccl"))


def open_control_channel(timeout: float, monitored: bool = False) -> ControlChannel:
    """Returns a new control channel among all ranks, on a gloo group of its own.

    The training thread's channel is `monitored`: it starts the thread that names a stalled rank.
    """
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return ControlChannel(timeout=timeout)
    rank, size = dist.get_rank(), dist.get_world_size()
    atexit.unregister(_let_workers_finish)
    atexit.register(_let_workers_finish)
    store = _unused_keys("channels")
    if monitored:
        store.set(
            status_store.key_of(rank), status_store.encode(RankStatus())
        )  # reading a key that is not there would block
    roll_call(store, rank, size, timeout)
    with _naming_the_interface():
        control = ControlChannel(
            rank, size, dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout)), store, timeout
        )
    if monitored:
        ending.use_control_group(control.group)
        control.monitor = Monitor(store, rank, size, timeout, timeout_of(_default_group()) or timeout)
    return control


def backends() -> dict[str, str]:
    """Returns the default group's backend for each device type that it serves."""
    return dict(pair.split(":") for pair in dist.get_backend_config().split(","))


def change_timeouts(timeout: float) -> None:
    """Gives a new timeout to the default group, and to every group that `set_timeout` was given."""
    for group in {_default_group(), *_timed}:
        set_timeout(group, timeout)


def set_timeout(group: dist.ProcessGroup, timeout: float) -> None:
    """Gives the group this timeout now, and later ones through `change_timeouts`. Warns if its backend cannot."""
    _timed.add(group)
    try:
        group.set_timeout(timedelta(seconds=timeout))
    except RuntimeError as error:  # from 2.14 on, torch warns by itself
        warn(
            f"timeout={timeout:g} could not be set on a process group, which keeps its earlier one ({error}). "
            "Pass the timeout to torch.distributed.init_process_group()."
        )
