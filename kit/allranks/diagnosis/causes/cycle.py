"""`cycle`: ranks that wait for each other in a circle."""

from __future__ import annotations

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import Explanation, sides_of
from allranks.diagnosis.waiting.graph import Deadlock
from allranks.diagnosis.waiting.waits import Wait
from allranks.english import label, subject
from allranks.runtimes.calls import Purpose, has_purpose
from allranks.trace.cell import Call
from allranks.trace.records import Kind

_LONGEST_SHOWN = 12


def circles(evidence: Evidence) -> list[Deadlock]:
    return evidence.graph.deadlocks


def explain(evidence: Evidence, deadlock: Deadlock) -> Explanation:
    calls = deadlock.calls.values()
    messages = [call for call in calls if call.kind in (Kind.SEND, Kind.RECEIVE)]
    if not messages:
        advice = "Where groups overlap, all ranks must go through them in one agreed order, such as by lowest member."
    elif len(messages) < len(calls):
        advice = (
            "A rank in a collective can neither send nor receive. Put both ends of each message on the same side "
            "of the collective, and check that no send is left out."
        )
    elif any(_is_sendrecv(evidence, call) for call in messages[:_LONGEST_SHOWN]):
        advice = "All ranks must take their neighbours in the same order, each receiving from the one that sends to it."
    elif any(call.operation.name.startswith("I") for call in messages):
        advice = "Start all of a rank's sends and receives before it waits for any of them."
    else:
        advice = "Use sendrecv or non-blocking calls, or let even ranks send first while odd ranks receive."
    summary = subject(deadlock.calls, "waits for itself", "wait for each other in a circle")
    return Explanation(summary, sides_of(deadlock.calls), _spell_out(deadlock.waits), advice)


def _is_sendrecv(evidence: Evidence, call: Call) -> bool:
    """mpi4py's form for objects shows as a send and a receive from one line."""
    events = evidence.cell.ranks[call.rank].events
    kinds = set(events["kind"][events["site"] == call.site_id].tolist()) if call.frame else set()
    return has_purpose(call.operation.name, Purpose.EXCHANGE) or kinds >= {Kind.SEND, Kind.RECEIVE}


def _spell_out(waits: list[Wait]) -> list[str]:
    by_rank = {wait.rank: wait for wait in waits}
    path: dict[int, int] = {}
    rank = min(by_rank)
    while rank not in path:
        awaited = (other for other in by_rank[rank].missing if other in by_rank and other != rank)
        path[rank] = min(awaited, default=rank)
        rank = path[rank]
    circle = list(path)[list(path).index(rank) :]
    lines = []
    for member in circle[:_LONGEST_SHOWN]:
        call, others = by_rank[member].call, by_rank[member].missing - {member}
        whom = f"any of {label(others)}" if by_rank[member].either and len(others) > 1 else f"rank {path[member]}"
        among = f" among {label(call.group.members)}" if call.kind == Kind.COLLECTIVE else ""
        lines.append(f"Rank {member} waits for {whom} in {call.describe()}{among}.")
    if len(circle) > _LONGEST_SHOWN:
        lines.append(f"And so on, through {len(circle)} ranks.")
    return lines
