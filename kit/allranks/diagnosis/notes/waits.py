"""Notes on waits that have ended: those that the guard cut short, and those for a slow rank."""

from __future__ import annotations

from collections.abc import Iterator

from allranks.diagnosis.delays.wording import note_on
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import MOST_NOTES
from allranks.diagnosis.hosts import hosts_of
from allranks.diagnosis.waiting.waits import SHORT_WAIT_SECONDS
from allranks.english import label
from allranks.trace.cell import Call
from allranks.trace.entries.base import at_line
from allranks.trace.entries.timing import LEAST_RUN_SECONDS
from allranks.trace.records import Flag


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


def holdups(evidence: Evidence) -> Iterator[str]:
    """The ranks that cost the job much of its steady run."""
    cell = evidence.cell
    if all(seen.now - seen.origin < LEAST_RUN_SECONDS * 1e9 for seen in cell.ranks.values()):
        return
    notable = [holdup for holdup in evidence.delays.holdups if holdup.is_notable]
    for holdup in notable[:MOST_NOTES]:
        yield note_on(holdup, hosts_of(cell, cell.ranks))
