"""Where recorded processes stand at the start and at the end of their job.

All must meet in `initialize` or `MPI_Init`, and again in JAX's shutdown barrier or `MPI_Finalize`.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from allranks.diagnosis.state.activity import lost_its_peer
from allranks.trace.cell import Cell, RankCell
from allranks.trace.entries import HOOKS, THREADS, Frame, Thread, innermost_of_user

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
    step = seen.exit
    for join in seen.joins.values():
        if (join.state == "entered" and not seen.returned) or (join.state == "failed" and lost_its_peer(seen)):
            frame = innermost_of_user(join.frames)
            return Meeting(join.call, frame, join.time, seen.seconds_since(join.time), join.limit, at_exit=False)
    if step and seen.is_in_last_barrier:
        frame = innermost_of_user(step.frames)
        return Meeting(step.step, frame, step.time, seen.seconds_since(step.time), step.limit, at_exit=True)
    return None


def meetings(cell: Cell, *, at_exit: bool) -> dict[int, Meeting]:
    found = {rank: meeting(seen) for rank, seen in cell.ranks.items()} if cell.recorded else {}
    return {rank: each for rank, each in found.items() if each and each.at_exit == at_exit}


def is_exiting(seen: RankCell) -> bool:
    """Whether its script is over, and Python now waits for its threads or runs its exit hooks."""
    return seen.exit is not None and seen.exit.step in (THREADS, HOOKS) and not (seen.death or seen.exited)


def users_threads(seen: RankCell) -> list[Thread]:
    return [thread for thread in seen.stack.threads if innermost_of_user(thread.frames)] if seen.stack else []


def is_idle(seen: RankCell) -> bool:
    return seen.stack is not None and seen.stack.cores is not None and seen.stack.cores < BUSY_CORES


def waits_on_locks(seen: RankCell) -> bool:
    """Whether all threads of the user's wait for one another, or for an event or a queue. A sleep ends by itself."""
    threads = users_threads(seen)
    return is_idle(seen) and bool(threads) and all(map(_waits_on_lock, threads))


def _waits_on_lock(thread: Thread) -> bool:
    return not thread.frames[0].user and thread.frames[0].file.endswith(_WAITS_ON_LOCK)


def without_failures_at_limit(cell: Cell) -> Cell:
    """When JAX gives up on a meeting it ends all processes. Then the wait is the finding, and not those deaths."""
    moments = []
    for seen in cell.ranks.values() if cell.recorded else ():
        has_failed = seen.death or seen.exited or seen.error
        if has_failed and (stay := meeting(seen)) and stay.limit and stay.seconds >= stay.limit - 1:
            moments.append((stay.since - seen.origin) / 1e9 + stay.limit)
    if not moments:
        return cell
    ranks = dict(cell.ranks)
    for rank, seen in cell.ranks.items():
        if seen.death and (seen.death.time - seen.origin) / 1e9 >= min(moments) - TOGETHER_SECONDS:
            ranks[rank] = dataclasses.replace(seen, death=None)
    note = "The wait reached its own time limit, and JAX then ended the job."
    return dataclasses.replace(cell, ranks=ranks, cut=cell.cut or "timeout", problems=(*cell.problems, note))
