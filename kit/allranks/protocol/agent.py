"""Between the notebook and the agent of each rank: orders one way, updates the other."""

from __future__ import annotations

import msgspec

from allranks.protocol.message import WireMessage
from allranks.protocol.prompt import DebuggerEvent
from allranks.protocol.testing import PhaseOutcome
from allranks.trace.changes import Change
from allranks.trace.entries.variables import Question


class AgentHello(WireMessage, frozen=True):
    """An agent's first message."""

    rank: int


class Update(WireMessage, frozen=True):
    """What is new on a rank. One comes at least every second.

    The changes of its trace follow as an attachment, from `pack_changes`. They may be megabytes, too many for JSON.
    """

    stdout: bytes
    stderr: bytes
    stalled: bool  # the rank sits in a call that may wait for others, or is stopped
    answers: int  # the id of the order that has just been carried out, or 0
    debugger: DebuggerEvent | None = None  # it follows all that the rank printed before
    phase_outcome: PhaseOutcome | None = None


def pack_changes(changes: list[Change]) -> bytes:
    return msgspec.msgpack.encode(changes)


def unpack_changes(attachment: bytes) -> list[Change]:
    return msgspec.msgpack.decode(attachment, type=list[Change])


class Order(WireMessage, frozen=True, kw_only=True):
    """Sent by `Agents.order` and carried out by `Relay._obey`, which answers with an update."""

    id: int = 0  # filled in when the order is sent


class Sync(Order, frozen=True):
    """Only send the latest records."""


class TakeStacks(Order, frozen=True):
    native: bool = False  # also the C++ frames, which takes seconds


class AskNccl(Order, frozen=True):
    """Add the counts of NCCL's RAS service to the trace, if it listens in the rank."""


class ClaimCode(Order, frozen=True):
    """In stacks, count the code under this path as the user's own, even if it is installed."""

    path: str


class Interrupt(Order, frozen=True):
    """Send the rank SIGINT."""


class HaltMpi(Order, frozen=True):
    level: int  # one of `records.Halt`


class ReleaseMpi(Order, frozen=True):
    """Let an MPI call through the guard early."""

    serial: int


class CutCell(Order, frozen=True):
    """Write a `Cut` entry, with the time on the rank's own clock."""

    cell: int
    reason: str


class RestartWaits(Order, frozen=True):
    """Count the rank's waits from now, since a peer was paused in the debugger until now."""


class RankOrder(Order, frozen=True):
    """An order that the agent passes on, whole, to `Rank._obey`.

    That runs in a thread of its own, so it works while the cell is stuck, unless the cell holds the GIL. The agent
    answers when the rank is done, so whatever the rank wrote to its trace arrives with the answer.
    """


class Ping(RankOrder, frozen=True):
    """Do nothing. Whatever the rank has sent to its agent before arrives ahead of the answer."""


class BreakConnections(RankOrder, frozen=True):
    """Shut gloo's sockets, so that a collective that hangs on them fails."""


class Insist(RankOrder, frozen=True):
    """Interrupt the cell in a way that its `except` cannot swallow."""


class ReadVariables(RankOrder, frozen=True):
    """Write the answers to the trace, as a `Variables` entry."""

    cell: int
    questions: tuple[Question, ...] | None  # None for all that a diagnosis could ask


class Flushed(RankOrder, frozen=True):
    """A recorded rank may end, since its trace is written. Its agent sends this in answer to a `Flush`."""


class CompileAlone(RankOrder, frozen=True):
    """The compilation with this record waits for ranks that cannot come to it."""

    serial: int


class DebuggerOrder(RankOrder, frozen=True):
    """For `Console.receive`."""


class DebugCommand(DebuggerOrder, frozen=True):
    line: str


class Decision(DebuggerOrder, frozen=True):
    """On a `prompt.Proposal`."""

    go: bool


class ClosePrompt(DebuggerOrder, frozen=True):
    """Leave the debugger, now and at every later breakpoint of this cell."""

    stops_cell: bool


class Detach(RankOrder, frozen=True):
    """Remove all hooks. The agent of an attached engine sends this by itself when the notebook has gone."""
