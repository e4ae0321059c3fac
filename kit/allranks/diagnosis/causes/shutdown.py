"""`blocked` at the end of a script: a process does not exit.

One rank often works on alone after the others are done, and that harms nobody. So a long wait at exit is a finding only
if the rank looks stuck, or if the wait has ended the job.
"""

from __future__ import annotations

from collections.abc import Iterator

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import Explanation, Fault, Side
from allranks.diagnosis.state.lifecycle import is_exiting, is_idle, meetings, waits_on_locks
from allranks.diagnosis.state.stacks import current_line, users_threads
from allranks.english import subject
from allranks.ranges import alike
from allranks.trace.cell import Cell, RankCell
from allranks.trace.entries import HOOKS, JAX_SHUTDOWN, TEARDOWN, THREADS, Frame, innermost_of_user


def late_ranks(cell: Cell) -> list[int]:
    """The ranks that others wait for at exit."""
    waiting = meetings(cell, at_exit=True)
    ranks = cell.ranks.items() if waiting else ()
    return [rank for rank, seen in ranks if rank not in waiting and not (seen.ended or seen.torn)]


def looks_stuck(seen: RankCell) -> bool:
    return (is_exiting(seen) and is_idle(seen)) or waits_on_locks(seen)


def held_up_exits(evidence: Evidence) -> Iterator[Fault]:
    cell = evidence.cell
    waiting = meetings(cell, at_exit=True)
    late = [rank for rank in late_ranks(cell) if not (cell.ranks[rank].death or rank in evidence.graph.by_rank)]
    stuck = [rank for rank in late if cell.cut or looks_stuck(cell.ranks[rank])]
    if stuck:
        waited = max(stay.seconds for stay in waiting.values())
        if not cell.cut:
            waited = min(waited, *(_seconds_quiet(cell.ranks[rank]) for rank in stuck))
        yield Fault(culprits=tuple(stuck), others=list(waiting), site=_line(cell.ranks[stuck[0]]), waited=waited)


def endless_exits(evidence: Evidence) -> Iterator[Fault]:
    """Nobody waits for these, but the job cannot end."""
    ranks = evidence.cell.ranks
    running = [rank for rank, seen in ranks.items() if not (seen.death or seen.exited)]
    if not evidence.cell.recorded:  # under `run`, a rank that has ended only waits for the verdict
        running = [rank for rank in running if not ranks[rank].ended]
    if running and all(is_exiting(ranks[rank]) and waits_on_locks(ranks[rank]) for rank in running):
        waited = min(_seconds_quiet(ranks[rank]) for rank in running)
        yield Fault(culprits=tuple(running), site=_line(ranks[running[0]]), waited=waited)


def endless_teardowns(evidence: Evidence) -> Iterator[Fault]:
    """Ranks that `run` killed after their exit hooks. Those outside the user's code may only wait for the others."""
    ranks = evidence.cell.ranks
    late = [rank for rank, seen in ranks.items() if seen.exit and seen.exit.step == TEARDOWN and not seen.exited]
    if late:
        culprits = [rank for rank in late if _line(ranks[rank])] or late
        first = ranks[culprits[0]]
        yield Fault(culprits=tuple(culprits), site=_line(first), waited=_seconds_quiet(first))


def _seconds_quiet(seen: RankCell) -> float:
    times = [seen.origin, int(seen.events["end"].max(initial=0)), seen.exit.time if seen.exit else 0]
    return seen.seconds_since(max(times))


def _line(seen: RankCell) -> Frame | None:
    threads = users_threads(seen)
    return current_line(seen) or (innermost_of_user(threads[0].frames) if threads else None)


_STEPS = {
    THREADS: (
        "joining a thread at exit",
        "Python waits for every thread that is no daemon. Stop it before the script ends, or pass daemon=True.",
    ),
    HOOKS: ("in an exit hook", "Its stack shows the hook, and what holds it. If it is only slow, raise --timeout."),
    TEARDOWN: (
        "in Python's teardown",
        "Destructors run there in no fixed order, and their calls are not traced. Close such objects before the "
        "script ends. If it is only slow, raise --timeout.",
    ),
    "": ("still in the script", "Its stack shows what holds it. If it is only slow, raise --timeout."),
}
_LIMIT = (
    " JAX ends all processes if they do not exit within {limit:.0f} s of each other: for long work at the end, "
    "call jax.distributed.shutdown() on all ranks before it, or raise shutdown_timeout_seconds."
)


def explain(evidence: Evidence, fault: Fault) -> Explanation:
    cell = evidence.cell
    steps = {rank: step.step if (step := cell.ranks[rank].exit) else "" for rank in fault.culprits}
    doing = {rank: (_STEPS[step][0], "", _line(cell.ranks[rank])) for rank, step in steps.items()}
    waiting = meetings(cell, at_exit=True) if fault.others else {}
    sides = [Side(tuple(ranks), *doing[ranks[0]]) for ranks in alike(doing)]
    for ranks in alike(waiting, lambda stay: (stay.call, stay.frame)):
        sides.append(Side(tuple(ranks), waiting[ranks[0]].call, frame=waiting[ranks[0]].frame))
    summary, advice = f"{subject(fault.culprits, 'does', 'do')} not exit", _STEPS[steps[fault.culprits[0]]][1]
    if first := next(iter(waiting.values()), None):
        place = "JAX's shutdown barrier" if first.call == JAX_SHUTDOWN else first.call
        summary += f", while {subject(waiting, 'waits', 'wait')} in {place}"
        advice += _LIMIT.format(limit=first.limit) if first.limit else ""
    return Explanation(summary, sides, advice=advice)
