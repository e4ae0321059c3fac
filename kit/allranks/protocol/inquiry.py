"""From the agent that judges a recorded job to all others, as a file in the run's folder."""

from __future__ import annotations

import msgspec

from allranks.protocol.message import WireMessage
from allranks.trace.entries import Question


class DivergentCall(msgspec.Struct, frozen=True):
    """The call that a finding is about, on one rank."""

    rank: int
    start: int  # on that rank's clock
    line: int  # of the user's innermost frame
    is_past: bool  # the rank has gone on from it, so that its variables are no longer those of the call


class Inquiry(WireMessage, frozen=True):
    """A verdict's questions. Each agent has the answers written to its rank's trace."""

    questions: tuple[Question, ...]
    calls: tuple[DivergentCall, ...]

    def call_of(self, rank: int) -> DivergentCall | None:
        for call in self.calls:
            if call.rank == rank:
                return call
        return None
