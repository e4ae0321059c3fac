"""`cycle`: ranks that wait for each other in a circle, or each for itself."""

from __future__ import annotations

from collections.abc import Iterator

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import Explanation, sides_of
from allranks.diagnosis.grouping import all_of, first_value, group_by
from allranks.diagnosis.waiting.graph import Deadlock
from allranks.diagnosis.waiting.waits import Wait, calls_of
from allranks.english import label, subject
from allranks.runtimes.calls import Purpose, has_purpose
from allranks.trace.cell import Call
from allranks.trace.entries.base import at_line
from allranks.trace.records import Kind

_LONGEST_SHOWN = 12


def circles(evidence: Evidence) -> list[Deadlock]:
    """Every circle of waits that has no way out."""
    return [deadlock for deadlock in evidence.graph.deadlocks if not _is_with_itself(deadlock)]


def own_messages(evidence: Evidence) -> Iterator[Deadlock]:
    """Ranks that wait to send to themselves, or to receive from themselves. Those on one line are one fault."""
    deadlocks = [deadlock for deadlock in evidence.graph.deadlocks if _is_with_itself(deadlock)]
    for alike in group_by(deadlocks, lambda deadlock: str(first_value(deadlock.calls).frame)).values():
        waits = list(all_of(deadlock.waits for deadlock in alike))
        calls = calls_of(waits)
        yield Deadlock(culprits=tuple(sorted(calls)), calls=calls, waits=waits, waited=alike[0].waited)


def _is_with_itself(deadlock: Deadlock) -> bool:
    return all(wait.call.is_message and wait.call.peer == wait.rank for wait in deadlock.waits)


def explain_own(evidence: Evidence, deadlock: Deadlock) -> Explanation:
    summary = subject(deadlock.calls, "waits for itself", "each wait for themselves")
    if first_value(deadlock.calls).kind == Kind.SEND:
        problem = "A send to the rank's own number waits for a receive that the rank itself would have to begin."
    else:
        problem = "A receive from the rank's own number waits for a message that the rank itself has not sent."
    advice = (
        "Skip the rank's own number in both the sends and the receives, and let it use its own data directly. "
        "Or start that send with isend or Isend, then receive, and only then wait for the send."
    )
    return Explanation(summary, sides_of(deadlock.calls), [problem], advice)


def explain(evidence: Evidence, deadlock: Deadlock) -> Explanation:
    summary = subject(deadlock.calls, "waits for itself", "wait for each other in a circle")
    details = list(_spell_out(deadlock.waits))
    return Explanation(summary, sides_of(deadlock.calls), details, _advice(evidence, deadlock))


def _advice(evidence: Evidence, deadlock: Deadlock) -> str:
    messages = [call for call in deadlock.calls.values() if call.is_message]
    if not messages:
        return "Where groups overlap, all ranks must go through them in one agreed order, such as by lowest member."
    for call in messages[:_LONGEST_SHOWN]:
        if probe := evidence.graph.messages.probe_that_holds(call):
            return (
                f"Rank {probe.rank} has matched the message of rank {call.rank} with {probe.operation.name}"
                f"{at_line(probe.frame)}, but a synchronous or large send ends only when its message is received. "
                "Receive each message right after its probe, or start all sends with Isend or Issend and wait later."
            )
    if len(messages) < len(deadlock.calls):
        return (
            "A rank in a collective can neither send nor receive. Put both ends of each message on the same side "
            "of the collective, and check that no send is left out."
        )
    if any(_is_sendrecv(evidence, call) for call in messages[:_LONGEST_SHOWN]):
        return "All ranks must take their neighbours in the same order, each receiving from the one that sends to it."
    if any(call.operation.name.startswith("I") for call in messages):
        return "Start all of a rank's sends and receives before it waits for any of them."
    return "Use sendrecv or non-blocking calls, or let even ranks send first while odd ranks receive."


def _is_sendrecv(evidence: Evidence, call: Call) -> bool:
    if has_purpose(call.operation.name, Purpose.EXCHANGE):
        return True
    if call.frame is None:
        return False
    # mpi4py's form for objects shows as a send and a receive from one line.
    events = evidence.cell.ranks[call.rank].events
    kinds = set(events["kind"][events["site"] == call.site_id].tolist())
    return kinds >= {Kind.SEND, Kind.RECEIVE}


def _spell_out(waits: list[Wait]) -> Iterator[str]:
    """A sentence for each step round one circle."""
    by_rank = {wait.rank: wait for wait in waits}
    circle = _one_circle(by_rank)
    for rank, awaited in circle[:_LONGEST_SHOWN]:
        wait = by_rank[rank]
        others = wait.missing - {rank}
        whom = f"rank {awaited}"
        if wait.either and len(others) > 1:
            whom = f"any of {label(others)}"
        where = wait.call.describe()
        if wait.call.kind == Kind.COLLECTIVE:
            where += f" among {label(wait.call.group.members)}"
        yield f"Rank {rank} waits for {whom} in {where}."
    if len(circle) > _LONGEST_SHOWN:
        yield f"And so on, through {len(circle)} ranks."


def _one_circle(by_rank: dict[int, Wait]) -> list[tuple[int, int]]:
    """Each rank of a circle, and the one that it waits for. It is found by going on to the lowest awaited rank."""
    path: dict[int, int] = {}
    rank = min(by_rank)
    while rank not in path:
        awaited = [other for other in by_rank[rank].missing if other in by_rank and other != rank]
        path[rank] = min(awaited, default=rank)
        rank = path[rank]
    start = list(path).index(rank)
    return list(path.items())[start:]
