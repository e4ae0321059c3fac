"""Between the notebook and its hub.

The notebook sends `StartHub`, then the cluster's `Options`, and later `RanksJoined`. The hub answers once with
`HubReady`, and may send `HubFailed` at any time. Closing the link ends the hub and all that it started.
"""

from __future__ import annotations

from typing import Any

import msgspec

from allranks.protocol.message import WireMessage


class StartHub(WireMessage, frozen=True):
    version: str
    key: str
    scratch: str
    bind: str  # where the arbiter listens for attached engines; otherwise the launcher decides


class StartProcesses(WireMessage, frozen=True):
    """For ranks that are no engines, after `HubReady`: start them. They get their requests from this port."""

    port: int


class RanksJoined(WireMessage, frozen=True):
    """From now on the agents notice a rank's death, so the hub stops asking the launcher."""


class Controller(msgspec.Struct, frozen=True):
    """An ipyparallel controller, and how its engines reach this host."""

    connection: dict[str, Any]  # ipyparallel's own connection info; empty for ranks that are no engines
    bind: str  # the one address on which our servers listen
    address: str  # the address by which the ranks know this host
    coordinator: str = ""  # JAX's, as host:port, if the hub runs it
    uses_ssh: bool = False
    has_our_certificate: bool = False  # said of the coordinator


class HubReply(WireMessage, frozen=True):
    """What the hub sends. `HubHandle` reads it."""


class HubReady(HubReply, frozen=True):
    arbiter_port: int
    controller: Controller | None  # None for attached engines, which have their own


class HubFailed(HubReply, frozen=True):
    text: str
