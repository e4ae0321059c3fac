"""Choose the one address of this host on which a cluster's servers listen."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Iterable
from pathlib import Path

import psutil

from allranks.errors import AllranksError
from allranks.protocol.channel import LOOPBACK, route_to

ANY = ("0.0.0.0", "*")  # ipyparallel's words for all interfaces

_ROUTES = Path("/proc/net/route")


def is_loopback(address: str) -> bool:
    return address.startswith("127.")


def resolve(name: str) -> str:
    """The IPv4 address of a name. It is empty for one that is not known here."""
    try:
        return socket.gethostbyname(name)
    except (OSError, UnicodeError):
        return ""


def is_ours(address: str) -> bool:
    return any(address in addresses for addresses in _interfaces().values())


def facing(hosts: Iterable[str], remedy: str) -> str:
    """The address at which these hosts reach this one.

    The route to them is the best evidence: on a login node, its own name often stands for the public interface, and on
    a workstation for loopback.
    """
    for host in hosts:
        with contextlib.suppress(OSError, UnicodeError):  # a name that only ssh or the scheduler knows
            address = route_to(host)
            if not is_loopback(address):
                return address
    named = resolve(socket.gethostname())
    if is_ours(named):
        return named
    interfaces = _interfaces()
    candidates = list(interfaces.get(_default_interface(), []))
    if not candidates:
        for found in interfaces.values():
            candidates += found
    if not candidates:
        return LOOPBACK
    if len(candidates) > 1:
        raise AllranksError(f"The ranks could reach this host at {' or '.join(candidates)}. {remedy}")
    return candidates[0]


def used_by_clients(port: int) -> list[str]:
    """The addresses of this host through which a server on all its interfaces is being reached."""
    try:
        connections = psutil.net_connections("tcp4")
    except psutil.AccessDenied:
        return []
    used = []
    for connection in connections:
        if connection.status != psutil.CONN_ESTABLISHED:
            continue
        if connection.laddr and connection.laddr.port == port:
            used.append(connection.laddr.ip)
    return used


def _interfaces() -> dict[str, list[str]]:
    """The IPv4 addresses of each interface that is up, apart from loopback."""
    states = psutil.net_if_stats()
    found: dict[str, list[str]] = {}
    for name, entries in psutil.net_if_addrs().items():
        state = states.get(name.partition(":")[0])  # an alias such as eth0:1 has the state of its interface
        if state is None or not state.isup:
            continue
        found[name] = []
        for entry in entries:
            if entry.family == socket.AF_INET and not is_loopback(entry.address):
                found[name].append(entry.address)
    return found


def _default_interface() -> str:
    with contextlib.suppress(OSError):  # only Linux has this file
        for line in _ROUTES.read_text().splitlines():
            interface, destination = line.split()[:2]
            if destination == "00000000":
                return interface
    return ""
