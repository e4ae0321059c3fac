"""From the agent that judges a recorded job to all others, as numbered notices at their meeting place."""

from __future__ import annotations

import msgspec

from allranks.protocol.message import WireMessage
from allranks.trace.entries.variables import Question


class DivergentCall(msgspec.Struct, frozen=True):
    """The call that a finding is about, on one rank."""

    rank: int
    start: int  # on that rank's clock
    line: int  # of the user's innermost frame
    is_past: bool  # the rank has gone on from it, so that its variables are no longer those of the call


class Post(WireMessage, frozen=True):
    """Read by each agent in `RecordingAgent._follow_posts`."""


class RollCall(Post, frozen=True):
    """Each agent publishes the latest state of its rank."""


class Conclusion(Post, frozen=True):
    """The verdict on a job that cannot go on is in the log."""

    ends_job: bool


class Inquiry(Post, frozen=True):
    """A verdict's questions. Each agent has the answers written to its rank's trace."""

    questions: tuple[Question, ...]
    calls: tuple[DivergentCall, ...]

    def call_of(self, rank: int) -> DivergentCall | None:
        for call in self.calls:
            if call.rank == rank:
                return call
        return None
