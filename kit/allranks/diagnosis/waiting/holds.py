"""Which calls the guard must let through, since its own hold may be what keeps the ranks from going on.

Without the guard, a launch and some MPI collectives return before their peers have come, and a program may count on
that. A rank that is let through loses the guard's protection for that call, so it is done only where it may be needed.
"""

from __future__ import annotations

import math

from allranks.diagnosis.state.lifecycle import BUSY_CORES, cores_in_use, is_exiting
from allranks.diagnosis.state.stacks import threads_of
from allranks.diagnosis.waiting.graph import WaitGraph
from allranks.diagnosis.waiting.waits import SHORT_WAIT_SECONDS, Wait, position_of
from allranks.ranges import alike
from allranks.trace.cell import Call, RankCell
from allranks.trace.entries.base import innermost_of_user
from allranks.trace.entries.process import Thread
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
    for ranks in alike(held, position_of):
        waits = [held[rank] for rank in ranks]
        longest = max(waits, key=lambda wait: wait.seconds)
        shortest = min(waits, key=lambda wait: wait.seconds)
        if _is_overdue(graph, longest):
            calls += [wait.call for wait in waits if _is_able_to_return(wait)]
        elif _vote_is_stuck(graph, shortest):
            calls += [wait.call for wait in waits]
    return calls


def _is_able_to_return(wait: Wait) -> bool:
    """Whether a call may end without the missing ranks. The receiver of a broadcast may need nobody but its root."""
    call = wait.call
    if call.flags & Flag.RELEASABLE:
        return True
    root = call.peer
    return root >= 0 and root != call.rank and root not in wait.missing


def _is_overdue(graph: WaitGraph, wait: Wait) -> bool:
    if not graph.cell.guard or wait.call.kind != Kind.COLLECTIVE:
        return False
    if not wait.missing or graph.at_other_calls(wait.call):
        return False
    late = [rank for rank in graph.holding_up(wait) if _is_in_host_code(graph, rank)]
    if not late:
        return False
    if _runs_ahead(graph, wait):
        return True
    patience = min(_patience(graph, graph.cell.ranks[rank]) for rank in late)
    return graph.stalled(wait) >= patience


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
    previous = wait.call.seq - 1
    if all(alignment.reached(rank) >= previous for rank in wait.missing):
        return False
    flags = alignment.tracks[wait.rank].column("flags", previous, previous + 1)
    return bool((flags & Flag.RELEASED).any())


def _patience(graph: WaitGraph, late: RankCell) -> float:
    """For how long a rank is held for this peer. It is let through before the timeout can blame the peer."""
    if graph.cell.is_whole_program:
        return SHORT_WAIT_SECONDS
    threads = threads_of(late)
    if threads and all(map(_needs_its_own_process, threads)):
        return math.inf
    seconds = _IDLE_PEER_SECONDS
    if cores_in_use(late) > BUSY_CORES:
        seconds = _BUSY_PEER_SECONDS
    if graph.cell.timeout:
        seconds = min(seconds, graph.cell.timeout / 2)
    return max(SHORT_WAIT_SECONDS, seconds)


def _needs_its_own_process(thread: Thread) -> bool:
    """Whether no other rank can end this thread's wait, or the thread ends none of the user's."""
    if innermost_of_user(thread.frames):
        return thread.frames[0].code.strip() in _UNTIMED_WAITS
    if thread.main:
        return False
    return _belongs_to_the_engine(thread) or _has_no_task(thread)


def _belongs_to_the_engine(thread: Thread) -> bool:
    for frame in thread.frames:
        if any(package in frame.file for package in _ENGINES_PACKAGES):
            return True
    return not thread.frames


def _has_no_task(thread: Thread) -> bool:
    """Whether a pool's thread is idle. Its task may read a socket or wait for a process, without a user's line."""
    innermost = thread.frames[0]
    return innermost.file.endswith(("threading.py", "queue.py")) or innermost.function == "_worker"


def _vote_is_stuck(graph: WaitGraph, wait: Wait) -> bool:
    """Whether all have come to an MPI collective, but one that went ahead makes no MPI calls to carry the vote on."""
    call = wait.call
    if call.kind != Kind.COLLECTIVE or call.is_launch:
        return False
    if wait.missing or wait.is_short:
        return False
    peers = graph.alignments[call.group_id].calls_at(call.seq).values()
    return any(peer.state == State.DONE for peer in peers) and not graph.at_other_calls(call)
