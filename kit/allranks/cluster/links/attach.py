"""Find a controller that the user started, for `%ranks attach`."""

from __future__ import annotations

import json
import os
import socket
from pathlib import Path
from typing import Any

from allranks.cluster.start import addresses
from allranks.errors import AllranksError
from allranks.protocol.channel import LOOPBACK, require_ipv4, route_to
from allranks.protocol.hub import Controller

_CLIENT_KEYS = {"interface", "location", "registration", "notification"}  # an engine's file lacks the last


def find_controller(target: str) -> Controller:
    """Read how to reach the controller, and check that it answers. `target` is a client file, or a profile."""
    path = _client_file(target)
    try:
        connection = dict(json.loads(path.read_text()))
    except (OSError, ValueError, TypeError):
        connection = {}
    if not connection.keys() >= _CLIENT_KEYS:
        raise AllranksError(f"{path} is not a controller's client file. Give its ipcontroller-client.json.")
    transport, _, interface = str(connection["interface"]).partition("://")
    host = connection["location"] if interface in addresses.ANY else interface
    if transport == "tcp":
        require_ipv4(host, "Start the controller with an IPv4 address as its --ip and --location.")
        if not connection.get("ssh"):
            _check_controller_is_reachable(host, connection["registration"], path)
    return _with_our_address(connection, host, interface)


def _client_file(target: str) -> Path:
    """The file itself, or the newest one of a profile."""
    path = Path(target).expanduser()
    if path.is_file():
        return path
    try:
        return max(_profile_folder(target).glob("security/ipcontroller*-client.json"), key=os.path.getmtime)
    except (OSError, ValueError):
        raise AllranksError(
            f"No running cluster was found for {target or 'the default profile'}. "
            "Give an IPython profile, or the path of an ipcontroller-client.json."
        ) from None


def _profile_folder(target: str) -> Path:
    from IPython.paths import locate_profile

    if not target:
        return Path(locate_profile("default"))
    path = Path(target).expanduser()
    if path.is_dir():
        return path
    return Path(locate_profile(target))


def _check_controller_is_reachable(host: str, port: int, path: Path) -> None:
    """Raise unless it answers. One that was killed leaves its file behind, and a client would wait in silence."""
    try:
        socket.create_connection((host, port), timeout=10).close()
    except OSError as error:
        raise AllranksError(
            f"The controller in {path} does not answer at {host}:{port}: {error.strerror or error}. "
            "Check that it still runs, and that this host can reach it."
        ) from None


def _with_our_address(connection: dict[str, Any], host: str, interface: str) -> Controller:
    """Add the address at which the engines can reach this process: that from which it reaches their controller."""
    try:
        address = route_to(host)
    except OSError as error:
        raise AllranksError(f"Cannot reach the controller's host {host}: {error}. Check the network.") from None
    if addresses.is_loopback(address) and interface in addresses.ANY:
        address = _used_by_engines(connection["registration"])
    return Controller(connection, bind=address, address=address)


def _used_by_engines(port: int) -> str:
    """Find the address by which engines reach a controller that listens on all interfaces of this host."""
    used = addresses.used_by_clients(port)
    if not used:
        return addresses.facing([], "Start the controller with one of them as its --ip.")
    for address in used:
        if not addresses.is_loopback(address):
            return address
    return LOOPBACK
