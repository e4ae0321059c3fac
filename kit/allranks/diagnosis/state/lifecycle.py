"""Where recorded processes stand at the start and at the end of their job.

All must meet in `initialize` or `MPI_Init`, and again in JAX's shutdown barrier or `MPI_Finalize`.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from allranks.diagnosis.state.activity import lost_its_peer
from allranks.diagnosis.state.stacks import users_threads
from allranks.trace.cell import Cell, RankCell
from allranks.trace.entries.base import Frame, innermost_of_user
from allranks.trace.entries.process import HOOKS, THREADS, Exit, Thread
from allranks.trace.entries.startup import Join

TOGETHER_SECONDS = 2.0  # failures this close count as one event
BUSY_CORES = 0.1
_WAITS_ON_LOCK = ("threading.py", "queue.py")


class Meeting(NamedTuple):
    """A rank's stay in a call that all ranks must make."""

    call: str
    frame: Frame | None
    since: int
    seconds: float
    limit: float | None
    at_exit: bool


def meeting(seen: RankCell) -> Meeting | None:
    """The call at start-up or at exit in which a rank waits for the others, if it does."""
    for join in seen.joins.values():
        if _still_waits_in(seen, join):
            return _stay(seen, join.call, join)
    if seen.exit and seen.is_in_last_barrier:
        return _stay(seen, seen.exit.step, seen.exit)
    return None


def _still_waits_in(seen: RankCell, join: Join) -> bool:
    if join.state == "failed":  # if it gave up on a peer, that is still where it waited
        return lost_its_peer(seen)
    return join.state == "entered" and not seen.returned


def _stay(seen: RankCell, call: str, entry: Join | Exit) -> Meeting:
    return Meeting(
        call=call,
        frame=innermost_of_user(entry.frames),
        since=entry.time,
        seconds=seen.seconds_since(entry.time),
        limit=entry.limit,
        at_exit=isinstance(entry, Exit),
    )


def meetings(cell: Cell, *, at_exit: bool) -> dict[int, Meeting]:
    """By rank, the stays at exit, or those at start-up."""
    if not cell.recorded:
        return {}
    found = {}
    for rank, seen in cell.ranks.items():
        stay = meeting(seen)
        if stay and stay.at_exit == at_exit:
            found[rank] = stay
    return found


def is_exiting(seen: RankCell) -> bool:
    """Whether its script is over, and Python now waits for its threads or runs its exit hooks."""
    if seen.exit is None or seen.death or seen.exited:
        return False
    return seen.exit.step in (THREADS, HOOKS)


def cores_in_use(seen: RankCell) -> float:
    """The CPU time per second that a rank was using at its latest stack; 0 where that is unknown."""
    if seen.stack is None or seen.stack.cores is None:
        return 0.0
    return seen.stack.cores


def is_busy(seen: RankCell) -> bool:
    """Whether a rank is known to use the CPU."""
    return cores_in_use(seen) >= BUSY_CORES


def is_idle(seen: RankCell) -> bool:
    """Whether a rank is known to use next to no CPU."""
    if seen.stack is None or seen.stack.cores is None:
        return False
    return seen.stack.cores < BUSY_CORES


def waits_on_locks(seen: RankCell) -> bool:
    """Whether all threads of the user's wait for one another, or for an event or a queue. A sleep ends by itself."""
    threads = users_threads(seen)
    if not threads or not is_idle(seen):
        return False
    return all(map(_waits_on_lock, threads))


def _waits_on_lock(thread: Thread) -> bool:
    innermost = thread.frames[0]
    return not innermost.user and innermost.file.endswith(_WAITS_ON_LOCK)


def seconds_into_cell(seen: RankCell, time: int) -> float:
    """A moment on a rank's clock as the time since the cell began. All begin together, so these compare."""
    return (time - seen.origin) / 1e9


def without_failures_at_limit(cell: Cell) -> Cell:
    """The cell without the deaths that came of JAX giving up on a meeting. Then the wait is the finding."""
    if not cell.recorded:
        return cell
    moments = []
    for seen in cell.ranks.values():
        if not (seen.death or seen.exited or seen.error):
            continue
        stay = meeting(seen)
        if stay and stay.limit and stay.seconds >= stay.limit - 1:
            moments.append(seconds_into_cell(seen, stay.since) + stay.limit)
    if not moments:
        return cell
    earliest = min(moments) - TOGETHER_SECONDS
    ranks = dict(cell.ranks)
    for rank, seen in cell.ranks.items():
        if seen.death and seconds_into_cell(seen, seen.death.time) >= earliest:
            ranks[rank] = dataclasses.replace(seen, death=None)
    return as_timed_out(cell, ranks, "The wait reached its own time limit, and JAX then ended the job.")


def as_timed_out(cell: Cell, ranks: dict[int, RankCell], note: str) -> Cell:
    """The cell with these `ranks`, as if a timeout had stopped it, and with a `note` on what really did."""
    return dataclasses.replace(cell, ranks=ranks, cut=cell.cut or "timeout", problems=(*cell.problems, note))
