"""Which calls the guard must let through, since its own hold may be what keeps the ranks from going on.

Without the guard, a launch and some MPI collectives return before their peers have come, and a program may count on
that. A rank that is let through loses the guard's protection for that call, so it is done only where it may be needed.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from allranks.diagnosis.state.lifecycle import BUSY_CORES, is_exiting
from allranks.diagnosis.waiting.graph import WaitGraph
from allranks.diagnosis.waiting.waits import SHORT_WAIT_SECONDS, Wait
from allranks.ranges import alike
from allranks.trace.cell import Call, RankCell
from allranks.trace.entries import Thread, innermost_of_user
from allranks.trace.records import Flag, Kind, State

# A script's ranks end with it. Those of a notebook need `recover` if they are let through and then disagree.
_IDLE_PEER_SECONDS = 10.0
_BUSY_PEER_SECONDS = 60.0  # it may spin until a file appears, but far more often it has work to do
_UNTIMED_WAITS = ("waiter.acquire()",)  # in threading.py, below every queue, event and future
_ENGINES_PACKAGES = ("/ipykernel/", "/ipyparallel/", "/IPython/", "/zmq/")


def to_let_through(graph: WaitGraph) -> list[Call]:
    """Held calls that close a circle of waits, or whose peers have long waited for something that we cannot see."""
    if graph.releasable:
        return graph.releasable
    held = {wait.rank: wait for wait in graph.live if wait.call.state == State.HELD}
    calls: list[Call] = []
    for ranks in alike(held, lambda wait: (wait.call.group_id, wait.call.seq)):
        waits = [held[rank] for rank in ranks]
        if _is_overdue(graph, max(waits, key=lambda wait: wait.seconds)):
            calls += _able_to_return(waits)
        elif _vote_is_stuck(graph, min(waits, key=lambda wait: wait.seconds)):
            calls += [wait.call for wait in waits]
    return calls


def _able_to_return(waits: list[Wait]) -> Iterator[Call]:
    """Also the receivers of a broadcast, who may need nobody but its root."""
    for wait in waits:
        call = wait.call
        has_its_root = call.peer >= 0 and call.peer != call.rank and call.peer not in wait.missing
        if call.flags & Flag.RELEASABLE or has_its_root:
            yield call


def _is_overdue(graph: WaitGraph, wait: Wait) -> bool:
    if wait.call.kind != Kind.COLLECTIVE or not wait.missing or not graph.cell.guard or graph.at_other_calls(wait.call):
        return False
    late = [rank for rank in graph.holding_up(wait) if _is_in_host_code(graph, rank)]
    if not late:
        return False
    if _runs_ahead(graph, wait):
        return True
    return graph.stalled(wait) >= min(_patience(graph, graph.cell.ranks[rank]) for rank in late)


def _is_in_host_code(graph: WaitGraph, rank: int) -> bool:
    seen = graph.cell.ranks.get(rank)
    if seen is None or seen.death or seen.condition:
        return False
    if seen.returned:
        return is_exiting(seen)
    return graph.activities[rank].compiling is None


def _runs_ahead(graph: WaitGraph, wait: Wait) -> bool:
    """Whether the peers have not even come to the call before this one, which the rank was let through to."""
    alignment = graph.alignments[wait.call.group_id]
    return any(alignment.reached(rank) < wait.call.seq - 1 for rank in wait.missing) and bool(
        alignment.tracks[wait.rank].column("flags", wait.call.seq - 1, wait.call.seq).sum() & Flag.RELEASED
    )


def _patience(graph: WaitGraph, late: RankCell) -> float:
    """For how long a rank is held for this peer. It is let through before the timeout can blame the peer."""
    if graph.cell.is_whole_program:
        return SHORT_WAIT_SECONDS
    if late.stack and late.stack.threads and all(map(_needs_its_own_process, late.stack.threads)):
        return math.inf
    is_busy = late.stack is not None and (late.stack.cores or 0) > BUSY_CORES
    seconds = _BUSY_PEER_SECONDS if is_busy else _IDLE_PEER_SECONDS
    return max(SHORT_WAIT_SECONDS, min(seconds, (graph.cell.timeout or math.inf) / 2))


def _needs_its_own_process(thread: Thread) -> bool:
    """Whether no other rank can end this thread's wait, or the thread ends none of the user's."""
    if innermost_of_user(thread.frames):
        return thread.frames[0].code.strip() in _UNTIMED_WAITS
    return not thread.main and (_is_engines(thread) or _has_no_task(thread))


def _is_engines(thread: Thread) -> bool:
    return not thread.frames or any(name in frame.file for frame in thread.frames for name in _ENGINES_PACKAGES)


def _has_no_task(thread: Thread) -> bool:
    """A pool's task may read a socket or wait for a process, without a line of the user's."""
    innermost = thread.frames[0]
    return innermost.file.endswith(("threading.py", "queue.py")) or innermost.function == "_worker"


def _vote_is_stuck(graph: WaitGraph, wait: Wait) -> bool:
    """All have come to an MPI collective, but one that went ahead makes no MPI calls that would carry the vote on."""
    call = wait.call
    if call.kind != Kind.COLLECTIVE or call.flags & Flag.LAUNCH or wait.missing or wait.seconds < SHORT_WAIT_SECONDS:
        return False
    peers = graph.alignments[call.group_id].calls_at(call.seq).values()
    return any(peer.state == State.DONE for peer in peers) and not graph.at_other_calls(call)
