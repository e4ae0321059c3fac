"""Faults with MPI's requests: `values` for a send buffer that changed too early, and `absent` for a missing wait."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import Explanation, Fault, sides_of
from allranks.english import label, subject
from allranks.trace.cell import Call, Cell, Events, RankCell
from allranks.trace.masks import has_flag, is_only_matched
from allranks.trace.records import Flag, Kind, State

_MOST_PER_RANK = 64
_MAY_STILL_READ = (
    "MPI may read it at any time until then, so the receiver can get the new data. Small messages are often "
    "copied at once, which hides this until they grow."
)
_WAIT_FIRST = (
    "Keep the request, and call its Wait before you write to the buffer again. Or give each message a buffer "
    "of its own, and wait for all with MPI.Request.Waitall."
)


def changed_buffers(evidence: Evidence) -> Iterator[Fault]:
    """Sends whose buffer was written to before their request was complete."""
    changed = _calls(evidence.cell, lambda events: has_flag(events, Flag.CHANGED))
    return _fault({rank: calls[0] for rank, calls in changed.items()})


def explain_buffer(evidence: Evidence, fault: Fault) -> Explanation:
    call = fault.calls[fault.culprits[0]]
    buffer = "the buffer"
    if call.name:
        buffer += f" {call.name}"
    summary = f"{label(fault.culprits)} changed {buffer} of {call.operation.name} before its request was complete"
    return Explanation(summary, sides_of(fault.calls), [_MAY_STILL_READ], _WAIT_FIRST)


def forgotten_requests(evidence: Evidence) -> Iterator[Fault]:
    """Requests that are open at the end of a program. In a notebook, a later cell may still wait for them."""
    if evidence.cell.is_whole_program:
        yield from _fault(open_requests(evidence))


def explain_forgotten(evidence: Evidence, fault: Fault) -> Explanation:
    name = fault.calls[fault.culprits[0]].operation.name
    return Explanation(
        f"{subject(fault.culprits, 'never waits', 'never wait')} for the request of {name}",
        sides_of(fault.calls),
        ["Until a Wait or Test completes it, MPI may still use its buffer, and the data may not have arrived."],
        "Keep each request, and call its Wait, or MPI.Request.Waitall, before its buffer is used or freed.",
    )


def open_requests(evidence: Evidence) -> dict[int, Call]:
    """Each rank's first open request, once all have ended. A receive to which nothing was sent does no harm."""
    cell, messages = evidence.cell, evidence.graph.messages
    if not cell.source.shows_ends or cell.cut in ("timeout", "interrupt"):
        return {}
    if not all(map(_has_ended_well, cell.ranks.values())):
        return {}
    found: dict[int, Call] = {}
    for rank, calls in _calls(cell, _is_open_request).items():
        for call in calls:
            if call.kind != Kind.RECEIVE or messages.has_one_for(call):
                found.setdefault(rank, call)
    return found


def _has_ended_well(seen: RankCell) -> bool:
    return seen.ended and not (seen.error or seen.stopped or seen.torn)


def _is_open_request(events: Events) -> np.ndarray:
    """Which records are open requests of the cell's thread. Another thread may go on after the cell."""
    is_own_mpi_call = ~has_flag(events, Flag.LAUNCH | Flag.BACKGROUND)
    is_request = np.isin(events["kind"], (Kind.SEND, Kind.RECEIVE, Kind.COLLECTIVE))
    return np.asarray(is_own_mpi_call & is_request & (events["state"] == State.PENDING) & ~is_only_matched(events))


def _calls(cell: Cell, wanted: Callable[[Events], np.ndarray]) -> dict[int, list[Call]]:
    """The first calls that the mask `wanted` picks, for each rank that has any."""
    found = {}
    for rank, seen in cell.ranks.items():
        events = seen.events[wanted(seen.events)]
        if len(events):
            found[rank] = cell.calls(rank, events[:_MOST_PER_RANK])
    return found


def _fault(calls: dict[int, Call]) -> Iterator[Fault]:
    if calls:
        yield Fault(culprits=tuple(sorted(calls)), calls=calls)
