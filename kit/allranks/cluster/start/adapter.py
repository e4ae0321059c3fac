"""What we need of any launcher of ipyparallel: to start ranks, notice their failure and end them."""

from __future__ import annotations

import ipaddress
import shutil
import socket
import sys
from typing import Any

import psutil

from allranks.cluster.start import addresses
from allranks.cluster.start.options import Options
from allranks.errors import AllranksError

WITHOUT_IPV4 = (
    "If the hosts can reach this one over IPv4, give that address with --set Cluster.controller_location=ADDRESS. "
    "Otherwise use `allranks record`, which needs no network."
)


class LauncherAdapter:
    """Drives `engines`, a launcher of ipyparallel. This base suits any whose engines are children of the hub."""

    leaves_this_host = False

    def __init__(self, engines: Any, options: Options) -> None:
        self.engines, self._options, self._n = engines, options, options.n
        self._chosen = engines._find_my_config(engines.config)
        self._default(engine_cmd=[self._chosen.get("remote_python", sys.executable), "-P", "-m", "allranks.engine"])
        self._default(delay=0)
        self._prepare()

    def _default(self, **traits: object) -> None:
        for name, value in traits.items():
            if self.engines.has_trait(name) and name not in self._chosen:
                setattr(self.engines, name, value)

    def _prepare(self) -> None:
        pass

    def address(self) -> str:
        """The address at which the engines' hosts reach this one."""
        return address_for(self._hosts())

    def _hosts(self) -> list[str]:
        """Some of the hosts on which the engines may run, as far as that is known."""
        return []

    def environment(self, *, on_loopback: bool) -> dict[str, str]:
        return {}

    def start(self) -> object:
        """Start the engines. A launcher of a third party may return an awaitable."""
        return self.engines.start(self._n)

    def has_failed(self) -> bool:
        """Whether any engine has ended."""
        engines = self.engines
        if hasattr(engines, "launchers"):  # one per engine that still runs
            return len(engines.launchers) < self._n
        return bool(engines.state == "after")

    def stop(self) -> None:
        """End what the hub cannot kill as its own children."""


def address_for(hosts: list[str]) -> str:
    """The address at which ranks on these hosts reach this one."""
    if _has_only_ipv6():
        name = socket.gethostname()
        raise AllranksError(f"{name} has only IPv6, and allranks connects its ranks over IPv4. {WITHOUT_IPV4}")
    return addresses.facing(hosts, "Choose one with --set Cluster.controller_ip=ADDRESS.")


def _has_only_ipv6() -> bool:
    """Judge by the host's interfaces, since its own name often stands for loopback."""
    versions = set()
    for entries in psutil.net_if_addrs().values():
        for entry in entries:
            if entry.family not in (socket.AF_INET, socket.AF_INET6):
                continue
            address = ipaddress.ip_address(entry.address)
            if not (address.is_loopback or address.is_link_local):
                versions.add(address.version)
    return versions == {6}


def require_command(command: list[str], remedy: str) -> None:
    if not shutil.which(command[0]):
        raise AllranksError(f"{command[0]} is not on PATH. {remedy}")
