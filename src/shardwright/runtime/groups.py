"""Starts or adopts the process group. The private names of `torch.distributed` that we use are here."""

import atexit
import os
import signal
import socket
import sys
import time
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shardwright.errors import ShardwrightError
from shardwright.runtime import board
from shardwright.runtime.launcher import Launch
from shardwright.runtime.monitor import Monitor
from shardwright.runtime.peers import Peers, never_arrived
from shardwright.runtime.stalls import Record

_LOOPBACK = ("127.0.0.1", "localhost")
_EXIT_GRACE = 60  # seconds that a rank may take to exit after an uncaught exception
_timed: "weakref.WeakSet[dist.ProcessGroup]" = weakref.WeakSet()  # the groups that follow `timeout`


def start_group(launch: Launch, timeout: float, device_type: str | None) -> None:
    """Starts the default group. `device_type` is what this rank means to use, or None if it has no device."""
    store = _connect(launch, timeout) if launch.size > 1 else dist.HashStore()
    kinds = _roll_call(dist.PrefixStore("shardwright/roll", store), launch, timeout, device_type or "")
    # Ranks that disagree start with gloo alone, over which `World` tells them all what is wrong.
    backend = backend_for(device_type) if device_type and len(set(kinds)) == 1 else "gloo"
    dist.init_process_group(
        backend, store=store, rank=launch.rank, world_size=launch.size, timeout=timedelta(seconds=timeout)
    )
    atexit.register(_end_group, os.getpid())


def _end_group(owner: int) -> None:
    if os.getpid() != owner or not dist.is_initialized():
        return
    if dist.get_world_size() == 1 or getattr(sys, "last_value", None) is None:
        dist.destroy_process_group()
    elif hasattr(signal, "alarm"):
        # NCCL's shutdown waits for the other ranks, which wait for this one, so the launcher would see no failure.
        # The alarm also ends a destructor that waits, when no Python thread can run any more.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_EXIT_GRACE)


def _let_workers_finish() -> None:
    """A gloo thread frees a finished collective's tensors under the GIL, and aborts a Python that is shutting down."""
    time.sleep(0.1)


def backend_for(device_type: str) -> str:
    """Offload and gathered metrics need the CPU in the group too."""
    if device_type == "cpu":
        return "gloo"
    backend = dist.Backend.default_device_backend_map.get(device_type, "gloo")
    return "gloo" if backend == "gloo" else f"cpu:gloo,{device_type}:{backend}"


def _connect(launch: Launch, timeout: float) -> Any:
    serves = launch.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        store = open_store(launch.address, launch.port, serves, timeout)
    except (RuntimeError, OSError) as error:
        where = f"{launch.address}:{launch.port}"
        if serves:
            raise ShardwrightError(f"rank 0 cannot listen at {where} ({error}).", "Set a free MASTER_PORT.") from error
        raise never_arrived([0], f"the start of the job, at {where}", timeout) from error
    # An agent's store outlives a restart, and still holds the addresses of the ranks that died.
    return dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def open_store(address: str, port: int, serves: bool, timeout: float, multi_tenant: bool = False) -> Any:
    # Left to itself, the store listens on every interface whatever its address.
    listener = socket.create_server(("127.0.0.1", port)) if serves and address in _LOOPBACK else None
    return dist.TCPStore(
        "127.0.0.1" if listener else address,
        listener.getsockname()[1] if listener else port,
        is_master=serves,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        multi_tenant=multi_tenant,
        master_listen_fd=listener.detach() if listener else None,
    )


def _roll_call(store: Any, launch: Launch, timeout: float, value: str) -> list[bytes]:
    names = [str(rank) for rank in range(launch.size)]
    store.set(names[launch.rank], value)
    try:
        store.wait(names, timedelta(seconds=timeout))
        return store.multi_get(names)
    except RuntimeError as error:
        try:
            absent = [int(name) for name in names if not store.check([name])]
        except RuntimeError:
            raise ShardwrightError("rank 0 left before the job had started.", "See its log.") from error
        raise never_arrived(absent, "the start of the job (the first prepare() or world())", timeout) from error


def connect_peers(timeout: float, monitored: bool = False) -> Peers:
    """A new, separate line of host exchanges among all ranks of the default group.

    The training thread's line is `monitored`: it starts the thread that names a stalled rank.
    """
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return Peers(timeout=timeout)
    rank, size = dist.get_rank(), dist.get_world_size()
    atexit.unregister(_let_workers_finish)
    atexit.register(_let_workers_finish)
    store = dist.distributed_c10d._get_default_store()
    number = store.add(f"shardwright/lines/{rank}", 1)
    store = dist.PrefixStore(f"shardwright/{number}", store)
    if monitored:
        store.set(board.key_of(rank), board.encode(Record()))  # reading a key that is not there would block
    _roll_call(store, Launch(rank=rank, size=size), timeout, "")
    peers = Peers(rank, size, dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout)), store, timeout)
    if monitored:
        peers.monitor = Monitor(store, rank, size, timeout, _timeout_of(dist.group.WORLD) or timeout)
    return peers


def backends() -> dict[str, str]:
    """The default group's backend for each device type that it serves."""
    return dict(pair.split(":") for pair in dist.get_backend_config().split(","))


def _timeout_of(group: Any) -> float | None:
    """The shortest timeout of the group's backends. A group that the script started has its own."""
    options = [getattr(group._get_backend(torch.device(device)), "options", None) for device in group._device_types]
    return min((each._timeout.total_seconds() for each in options if each is not None), default=None)


def change_timeouts(timeout: float) -> None:
    """Gives a new timeout to the default group, and to every group that `set_timeout` was given."""
    for group in {dist.group.WORLD, *_timed}:
        set_timeout(group, timeout)


def set_timeout(group: Any, timeout: float) -> None:
    _timed.add(group)
    for device in group._device_types:
        backend = group._get_backend(torch.device(device))
        if change := getattr(backend, "_set_default_timeout", None):
            change(timedelta(seconds=timeout))
