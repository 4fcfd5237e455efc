"""Makes sure that gloo, which carries the control channel, listens where the other nodes can reach it.

Gloo listens on the interface in GLOO_SOCKET_IFNAME, or else on the address of the host name, which is loopback on many
clusters. A rank that it cannot reach makes the others wait for the whole timeout. So the ranks of a job on several
nodes first try those addresses with plain sockets.
"""

import json
import os
import socket
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import torch.distributed as dist

from shardwright.distributed import addresses
from shardwright.errors import ShardwrightError, listing
from shardwright.log import logger

VARIABLE = "GLOO_SOCKET_IFNAME"
ADVICE = (
    f"On each node, set {VARIABLE} to the interface that reaches the others (`ip address` lists them), "
    "and let the nodes connect to each other on all TCP ports."
)
_CONNECT_TIMEOUT = 8.0  # enough for three lost SYN packets


@dataclass(frozen=True)
class Node:
    """Tells a rank's node from the others. Containers may have one host name on different networks."""

    host: str
    source: str  # its address on the route to the job's store, or "" if that is unknown


def choose_interface(store: dist.Store, rank: int, nodes: list[Node]) -> None:
    """Sets GLOO_SOCKET_IFNAME if it is unset and gloo's own choice is unreachable, or raises on every rank.

    `nodes` has an entry for each rank.
    """
    if len(set(nodes)) == 1:
        return
    routed = _routed_interface(nodes[rank], nodes)
    replacement = "" if _named_interfaces() else routed
    if replacement and addresses.is_loopback(addresses.address_of_host_name() or "127.0.0.1"):
        _use(replacement, rank, "the host name resolves to no address of this machine but loopback")
    failure = _try_ring(dist.PrefixStore("first", store), rank, nodes, routed)
    if not failure:
        return
    if replacement and not _named_interfaces():
        _use(replacement, rank, failure.splitlines()[0].rstrip("."))
    if failure := _try_ring(dist.PrefixStore("second", store), rank, nodes, routed):
        _let_all_hear(store, rank, len(nodes))
        raise ShardwrightError(*failure.splitlines(), ADVICE)


def _let_all_hear(store: dist.Store, rank: int, size: int) -> None:
    """Keeps rank 0, whose store may end with it, until the others have read the failure."""
    heard, deadline = 0, time.monotonic() + _CONNECT_TIMEOUT
    with suppress(RuntimeError):
        heard = store.add("heard", 1)
    while rank == 0 and heard < size and time.monotonic() < deadline:
        time.sleep(0.02)
        heard = store.add("heard", 0)


def _named_interfaces() -> list[str]:
    text = os.environ.get(VARIABLE, "")
    return text.split(",") if len(text) > 1 else []  # torch ignores a value of one character


def _routed_interface(mine: Node, nodes: list[Node]) -> str:
    """Returns the interface that leads to the other nodes. The store's node may reach the store over loopback."""
    outward = [node.source for node in (mine, *nodes) if node.source and not addresses.is_loopback(node.source)]
    return addresses.interface_with(addresses.source_towards(outward[0])) if outward else ""


def _use(interface: str, rank: int, reason: str) -> None:
    os.environ[VARIABLE] = interface  # groups that an engine or the script starts later need it too
    if rank == 0:
        logger.info("shardwright: set %s=%s, because %s.", VARIABLE, interface, reason)


def _gloo_addresses() -> list[str]:
    """Returns the addresses that gloo would listen on. Raises OSError for an interface that has none."""
    if not _named_interfaces():
        return [addresses.address_of_host_name() or "127.0.0.1"]
    known = addresses.interfaces()
    for name in _named_interfaces():
        if not known.get(name):
            raise OSError(f"{name!r} is none of its interfaces, {listing(each for each in known if known[each])}")
    return [known[name][0] for name in _named_interfaces()]


def _try_ring(store: dist.Store, rank: int, nodes: list[Node], routed: str) -> str:
    """Connects each rank to the next. Returns the same failure on all ranks, or "" if there was none."""
    following = (rank + 1) % len(nodes)
    setting = f"{VARIABLE}={os.environ[VARIABLE]}" if _named_interfaces() else f"{VARIABLE} unset"
    me = f"rank {rank} on {nodes[rank].host} ({setting})"
    hint = f"\nThe route from {nodes[rank].host} to the other nodes is through {routed}." if routed else ""
    with ExitStack() as listeners:
        try:
            ports = [listeners.enter_context(addresses.listen_on(each)).getsockname()[:2] for each in _gloo_addresses()]
        except OSError as error:
            ports = []
            store.compare_set("failure", "", f"{me} cannot listen: {error}.{hint}")
        store.set(f"listener/{rank}", json.dumps([me, hint, ports]))
        other, hint, ports = json.loads(store.get(f"listener/{following}"))
        for address, port in ports:
            try:
                socket.create_connection((address, port), _CONNECT_TIMEOUT).close()
            except OSError as error:
                store.compare_set("failure", "", f"rank {rank} cannot connect to {other} at {address}: {error}.{hint}")
        if store.add("tried", 1) == len(nodes):
            store.set("verdict", store.get("failure").decode() if store.check(["failure"]) else "")
        return store.get("verdict").decode()
