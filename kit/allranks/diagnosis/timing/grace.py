"""Decide how long ranks are waited for while a cell is being stopped.

Each function judges one look at the ranks. `running` are those that still run the cell, and can answer.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Set

from allranks.diagnosis.findings import Finding, Verdict
from allranks.diagnosis.state.lifecycle import is_exiting, waits_on_locks
from allranks.diagnosis.waiting.graph import WaitGraph
from allranks.diagnosis.waiting.waits import SHORT_WAIT_SECONDS, Wait
from allranks.trace.records import Kind, State

SETTLED_SECONDS = 0.2  # a rank that has been in a call for so long is not just passing through
GRACE_SECONDS = 3.0
_UNDECIDED_GRACE_SECONDS = 15.0
_COMPILE_GRACE_SECONDS = 60.0
_LEAST_TEARDOWN_SECONDS = 10.0  # a healthy teardown may outlast a short timeout, on a busy host


# After a finding, the ranks that are still on their way decide which side is the majority.


def moving_ranks(graph: WaitGraph, running: Set[int]) -> set[int]:
    """The ranks that have yet to come to rest in a call."""
    moving = set(running)
    if graph.releasable:  # some are about to be let through
        return moving
    going_on_alone = may_compile_alone(graph)
    for wait in graph.live:
        if wait.background or wait in going_on_alone:
            continue
        if wait.seconds > SETTLED_SECONDS:
            moving.discard(wait.rank)
    return moving


def may_compile_alone(graph: WaitGraph) -> list[Wait]:
    """The compilations that need not wait for their peers.

    There are none without the guard, where a rank that went on would hang in its launch instead.
    """
    if not graph.cell.guard:
        return []
    return graph.lone_compilations


def settling_limit(verdict: Verdict, moving: Set[int], elapsed: float, limit: float) -> float:
    """Return for how many seconds after a finding the `moving` ranks are waited for.

    `elapsed` have passed so far, and `limit` is the answer at the last look, or GRACE_SECONDS at the first. Ranks get
    longer while they compile, or if they could change who the culprits are.
    """
    graph = verdict.evidence.graph
    timeout = graph.cell.timeout or math.inf
    if any(graph.activities[rank].compiling for rank in graph.activities.keys() & moving):
        limit = min(elapsed, _COMPILE_GRACE_SECONDS, timeout) + GRACE_SECONDS
    if verdict.findings and _could_change_the_majority(verdict.findings[0], moving):
        limit = max(limit, min(_UNDECIDED_GRACE_SECONDS, timeout))
    return limit


def _could_change_the_majority(finding: Finding, moving: Set[int]) -> bool:
    if not finding.position:
        return False
    sizes = [len(set(side.ranks) - moving) for side in finding.sides]
    largest, second = heapq.nlargest(2, [*sizes, 0, 0])
    undecided = moving - finding.marks.keys()
    return len(undecided) >= max(1, largest - second)


# After the cut


def is_voting(graph: WaitGraph) -> bool:
    """Whether all members have voted on some MPI collective, and one has yet to see the result."""
    held = set()
    for wait in graph.live:
        if wait.call.state == State.HELD and not wait.missing:
            held.add((wait.call.group_id, wait.call.seq))
    for group, position in held:
        if group not in graph.alignments:
            continue
        calls = graph.alignments[group].calls_at(position)
        if all(call.state != State.REFUSED for call in calls.values()):
            return True
    return False


def is_about_to_enter(graph: WaitGraph, running: Set[int]) -> bool:
    """Whether some rank is still held, or has only just been told to go."""
    for wait in graph.live:
        if wait.rank not in running:
            continue
        if wait.call.state == State.HELD:
            return True
        if wait.call.state == State.ENTERED and wait.seconds < SETTLED_SECONDS:
            return True
    return False


def can_still_end(graph: WaitGraph, running: Set[int]) -> bool:
    """Whether some rank is not stuck inside a real collective."""
    stuck = {wait.rank for wait in graph.live if _is_stuck(graph, wait)}
    return bool(running - stuck)


def _is_stuck(graph: WaitGraph, wait: Wait) -> bool:
    can_give_up = wait.background or wait.call.kind in (Kind.KEY, Kind.SEND, Kind.RECEIVE, Kind.COMPILE)
    if can_give_up or wait.seconds <= SETTLED_SECONDS:
        return False
    if wait.call.state == State.PENDING:
        return not graph.cell.ranks[wait.rank].returned
    return wait.call.state == State.ENTERED


# A script's exit


def is_leaving(graph: WaitGraph, rank: int) -> bool:
    """Whether a rank's threads or exit hooks are at work, and have time left. They may be saving its results."""
    seen = graph.cell.ranks[rank]
    if seen.returned is None or not is_exiting(seen):
        return False
    if seen.condition or waits_on_locks(seen):
        return False
    for wait in graph.by_rank.get(rank, []):
        if wait.call.state != State.REFUSED and wait.missing and wait.seconds > SHORT_WAIT_SECONDS:
            return False
    return seen.seconds_since(seen.returned.time) < (graph.cell.timeout or math.inf)


def teardown_limit(timeout: float | None) -> float:
    """The seconds that a healthy script gets for the rest of Python's exit."""
    if timeout is None:
        return math.inf
    return max(timeout, _LEAST_TEARDOWN_SECONDS)
