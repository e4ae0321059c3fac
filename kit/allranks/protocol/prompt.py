"""What a rank's debugger tells the notebook's prompt. The agent passes it on inside an `agent.Update`."""

from __future__ import annotations

from allranks.protocol.message import WireMessage


class Paused(WireMessage, frozen=True):
    """The debugger waits for a `DebugCommand`."""

    reply: str  # all that it has printed since its last message


class Resumed(WireMessage, frozen=True):
    """The rank has left the debugger, and runs its cell again."""

    reply: str
    is_stepping: bool  # it will pause again at once, unless its cell ends


class Proposal(WireMessage, frozen=True):
    """A command has come to a collective, and waits for a `Decision`."""

    members: frozenset[int]
    signature: int


DebuggerEvent = Paused | Resumed | Proposal
