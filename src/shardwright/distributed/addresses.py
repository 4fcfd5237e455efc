"""Answers questions about this machine's addresses and routes, without sending anything."""

import ipaddress
import socket
from collections.abc import Iterator
from contextlib import suppress


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.partition("%")[0]).is_loopback


def loopback_interface() -> str:
    """Returns the name of the loopback interface on Linux and macOS, or "" elsewhere."""
    return next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "")


def _resolve(host: str) -> list[str]:
    """Returns the host's addresses, in the order that the system prefers."""
    try:
        return [str(found[4][0]) for found in socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):
        return []


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def listen_on(address: str) -> socket.socket:
    """Returns a socket that listens on a free port."""
    return socket.create_server((address, 0), family=_family(address))


def _routes(host: str) -> Iterator[tuple[str, str]]:
    """Yields the source and the destination address of each route to the host."""
    for address in _resolve(host):
        with suppress(OSError), socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
            probe.connect((address, 1))  # for UDP this only looks up the route
            yield probe.getsockname()[0], address


def source_towards(host: str) -> str:
    """Returns the address that this machine's packets to `host` come from, or "" if there is no route."""
    return next((source for source, _ in _routes(host)), "")


def is_this_machine(host: str) -> bool:
    return any(source == destination or is_loopback(destination) for source, destination in _routes(host))


def address_of_host_name() -> str:
    """Returns the first address of this machine's name that it can listen on, or "" if there is none."""
    for address in _resolve(socket.gethostname()):
        with suppress(OSError), listen_on(address):
            return address
    return ""


def interfaces() -> dict[str, list[str]]:
    """Returns the IP addresses of each network interface, those of IPv4 first."""
    import psutil  # type: ignore[import-untyped]

    return {
        name: [each.address for each in found if each.family in (socket.AF_INET, socket.AF_INET6)]
        for name, found in psutil.net_if_addrs().items()
    }


def interface_with(address: str) -> str:
    """Returns the name of the interface that has this address, or "" if none has."""
    return next((name for name, addresses in interfaces().items() if address in addresses), "")
