"""Notes on waits that have ended: those that the guard cut short, and those for a slow rank."""

from __future__ import annotations

from collections.abc import Iterator

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.waiting.stragglers import waited_for
from allranks.diagnosis.waiting.waits import SHORT_WAIT_SECONDS
from allranks.english import label
from allranks.trace.cell import Call
from allranks.trace.entries.base import at_line
from allranks.trace.records import Flag

STRAGGLER_SECONDS = 2.0
_SHARE_OF_RUN = 0.25
_SHARE_OF_WAITS = 0.75


def let_through_for_a_peer(evidence: Evidence) -> Iterator[str]:
    """Calls that the guard let through at once, since holding them closed a circle."""
    for calls in evidence.flagged(Flag.RELEASED):
        if _were_held_long(calls):
            return  # the rank ran ahead from there on
        yield f"{_let_through(calls)}, since a peer waited for it elsewhere."


def let_through_on_suspicion(evidence: Evidence) -> Iterator[str]:
    """The first call that the guard let through after a long wait, which may just have had a slow peer."""
    for calls in evidence.flagged(Flag.RELEASED):
        if _were_held_long(calls):
            yield f"{_let_through(calls)}, in case a peer was waiting for it through a file or a socket."
            return


def _were_held_long(calls: list[Call]) -> bool:
    return any(call.entered - call.start >= SHORT_WAIT_SECONDS * 1e9 for call in calls)


def _let_through(calls: list[Call]) -> str:
    who = label(call.rank for call in calls)
    return f"The guard let {who} into {calls[0].describe()}{at_line(calls[0].frame)} early"


def stragglers(evidence: Evidence) -> Iterator[str]:
    """A rank that accounts for most of the waiting, if that is much of the run."""
    cell = evidence.cell
    duration = max((seen.seconds_since(seen.origin) for seen in cell.ranks.values()), default=0)
    if duration < STRAGGLER_SECONDS or cell.untraced:  # a rank without a trace may have been later still
        return
    seconds = waited_for(cell, evidence.alignments)
    least = max(STRAGGLER_SECONDS, _SHARE_OF_RUN * duration, _SHARE_OF_WAITS * sum(seconds.values()))
    for rank, spent in seconds.items():
        if spent >= least:
            yield f"The others waited {spent:.1f} s in all for rank {rank}."
