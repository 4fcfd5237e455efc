"""Connects to the job's key-value store, and waits there for all ranks."""

import errno
import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from shardwright.distributed.control import never_arrived
from shardwright.distributed.launcher import Launch
from shardwright.distributed.status_store import RESTARTED, without_prefixes
from shardwright.errors import ShardwrightError
from shardwright.log import logger

_LOOPBACK = ("127.0.0.1", "localhost")
_START = "the start of the job (the first prepare() or world())"
_ADVICE = "Set MASTER_ADDR to an address of rank 0's host that every node reaches, and MASTER_PORT to an open port."
_WARN_UNREACHABLE = 10.0  # seconds
_WARN_REFUSED = 60.0  # longer, since it is normal while the server's process starts


def open_server(host: str, port: int, timeout: float, loopback: bool, multi_tenant: bool = False) -> dist.TCPStore:
    """Starts a store on this machine, which `host` names. Port 0 is any free one."""
    # Left to itself, the store listens on every interface whatever its address.
    listener = socket.create_server(("127.0.0.1", port)) if loopback else None
    return dist.TCPStore(
        "127.0.0.1" if listener else host,
        listener.getsockname()[1] if listener else port,
        is_master=True,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        multi_tenant=multi_tenant,
        master_listen_fd=listener.detach() if listener else None,
    )


def open_client(
    host: str, port: int, timeout: float, advice: str, check_cancelled: Callable[[], None] = lambda: None
) -> dist.TCPStore:
    """Connects to a store that may not be up yet, and logs `advice` if that takes long. Raises OSError in the end.

    torch's own retries cannot be interrupted, and do not say what to change.
    """
    start, warned = time.monotonic(), False
    while True:
        check_cancelled()
        try:
            socket.create_connection((host, port), min(timeout, 5.0)).close()
            return dist.TCPStore(host, port, timeout=timedelta(seconds=timeout), wait_for_workers=False)
        except OSError as error:
            waited = time.monotonic() - start
            patience = _WARN_REFUSED if isinstance(error, ConnectionRefusedError) else _WARN_UNREACHABLE
            if waited > timeout or (error.errno == errno.ENETUNREACH and waited > patience and _is_address(host)):
                raise
            if waited > patience and not warned:
                logger.warning("shardwright: still trying to connect to %s:%d (%s).\n  %s", host, port, error, advice)
                warned = True
            time.sleep(min(0.02 + waited / 10, 1.0))


def _is_address(host: str) -> bool:
    """A name may yet come to stand for another address, as a pod's does."""
    try:
        return bool(socket.getaddrinfo(host, None, flags=socket.AI_NUMERICHOST))
    except OSError:
        return False


def connect(launch: Launch, timeout: float) -> dist.Store:
    """Returns the job's store, which has no keys from before a restart."""
    where = f"{launch.address}:{launch.port}"
    of_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if launch.rank == 0 and not of_agent:
        try:
            return open_server(launch.address, launch.port, timeout, loopback=launch.address in _LOOPBACK)
        except (RuntimeError, OSError) as error:
            raise ShardwrightError(f"rank 0 cannot listen at {where} ({error}).", "Set a free MASTER_PORT.") from error
    try:
        store = open_client(launch.address.strip("[]"), launch.port, timeout, _ADVICE)
    except ConnectionRefusedError as error:
        raise never_arrived([0], f"the start of the job, at {where}", timeout, _ADVICE) from error
    except (RuntimeError, OSError) as error:
        raise ShardwrightError(f"rank {launch.rank} cannot connect to {where} ({error}).", _ADVICE) from error
    if not of_agent:
        return store
    _announce_restart(store, launch.rank)
    return _keys_of_this_start(store, launch, timeout)


def _announce_restart(store: dist.Store, rank: int) -> None:
    """Tells ranks that are left from before a restart to end. A process that connects again says nothing."""
    count = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    if count != "0" and store.add(f"{RESTARTED}/{rank}/{count}", 1) == 1:
        store.add(RESTARTED, 1)


def _keys_of_this_start(store: dist.Store, launch: Launch, timeout: float) -> dist.Store:
    """Agrees on a new prefix, since an agent's store outlives a restart and holds the addresses of dead ranks.

    The agents' restart counts will not do, because a node counts only the failures of its own ranks. So each rank takes
    a new ticket, and rank 0 answers every ticket with its own number. A rank 0 that died earlier cannot have.
    """
    tickets = dist.PrefixStore("shardwright/tickets", store)
    mine = tickets.add("taken", 1)
    if launch.rank:
        try:
            start = tickets.get(str(mine)).decode()
        except RuntimeError as error:
            raise never_arrived([0], _START, timeout) from error
        tickets.set(f"{start}/{launch.rank}", "")
        return dist.PrefixStore(f"start{start}", store)
    answered, deadline = 0, time.monotonic() + timeout
    receipts = {rank: f"{mine}/{rank}" for rank in range(1, launch.size)}
    while not tickets.check(list(receipts.values())):
        if time.monotonic() > deadline:
            raise never_arrived([rank for rank, key in receipts.items() if not tickets.check([key])], _START, timeout)
        if new := [str(ticket + 1) for ticket in range(answered, tickets.add("taken", 0))]:
            tickets.multi_set(new, [str(mine)] * len(new))  # type: ignore[attr-defined]
            answered += len(new)
        time.sleep(0.02)
    return dist.PrefixStore(f"start{mine}", store)


def roll_call(store: dist.Store, rank: int, size: int, timeout: float, value: str = "") -> list[str]:
    """Waits for all ranks, and returns their values. `store` needs a prefix that no other roll call has had."""
    names = [str(each) for each in range(size)]
    try:
        store.set(names[rank], value)
        store.wait(names, timedelta(seconds=timeout))
        return [each.decode() for each in store.multi_get(names)]
    except RuntimeError as error:
        try:
            absent = [int(name) for name in names if not store.check([name])]
        except RuntimeError:
            raise ShardwrightError("rank 0 left before the job had started.", "See its log.") from error
        raise never_arrived(absent, _START, timeout) from error


def host_of(store: dist.Store) -> str:
    """Returns the host that this rank was told to find the store at, or "" if it is not on the network."""
    base = without_prefixes(store)
    return base.host if isinstance(base, dist.TCPStore) else ""
