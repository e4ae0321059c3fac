"""`blocked` at the end of a script: a process does not exit.

One rank often works on alone after the others are done, and that harms nobody. So a long wait at exit is a finding only
if the rank looks stuck, or if the wait has ended the job.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import Doing, Explanation, Fault, sides_doing
from allranks.diagnosis.grouping import first_value, only, without
from allranks.diagnosis.state.lifecycle import is_exiting, is_idle, meetings, waits_on_locks
from allranks.diagnosis.state.stacks import current_line, users_threads
from allranks.english import subject
from allranks.trace.cell import Cell, RankCell
from allranks.trace.entries.base import Frame, innermost_of_user
from allranks.trace.entries.process import HOOKS, JAX_SHUTDOWN, TEARDOWN, THREADS


def late_ranks(cell: Cell) -> list[int]:
    """The ranks that others wait for at exit."""
    waiting = meetings(cell, at_exit=True)
    if not waiting:
        return []
    return [rank for rank, seen in without(cell.ranks, waiting).items() if not (seen.ended or seen.torn)]


def looks_stuck(seen: RankCell) -> bool:
    """Whether a rank idles in its exit, or all its threads wait on locks."""
    if is_exiting(seen) and is_idle(seen):
        return True
    return waits_on_locks(seen)


def held_up_exits(evidence: Evidence) -> Iterator[Fault]:
    """Ranks that others wait for at exit, and that look stuck or were still missing when the job was stopped."""
    cell = evidence.cell
    stuck = []
    for rank in late_ranks(cell):
        seen = cell.ranks[rank]
        if seen.death or rank in evidence.graph.by_rank:
            continue
        if cell.cut or looks_stuck(seen):
            stuck.append(rank)
    if not stuck:
        return
    waiting = meetings(cell, at_exit=True)
    waited = max(stay.seconds for stay in waiting.values())
    if not cell.cut:
        waited = min(waited, _seconds_quiet(cell, stuck))
    yield Fault(culprits=tuple(stuck), others=list(waiting), site=_line(cell.ranks[stuck[0]]), waited=waited)


def endless_exits(evidence: Evidence) -> Iterator[Fault]:
    """All remaining ranks are stuck in their exits. Nobody waits for them, but the job cannot end."""
    cell = evidence.cell
    stuck = []
    for rank, seen in cell.ranks.items():
        if seen.death or seen.exited:
            continue
        if seen.ended and not cell.recorded:  # under `run`, it only waits for the verdict
            continue
        if not (is_exiting(seen) and waits_on_locks(seen)):
            return
        stuck.append(rank)
    if stuck:
        yield Fault(culprits=tuple(stuck), site=_line(cell.ranks[stuck[0]]), waited=_seconds_quiet(cell, stuck))


def endless_teardowns(evidence: Evidence) -> Iterator[Fault]:
    """Ranks that `run` killed after their exit hooks. Those outside the user's code may only wait for the others."""
    cell = evidence.cell
    late = [rank for rank, seen in cell.ranks.items() if _step(seen) == TEARDOWN and not seen.exited]
    in_users_code = [rank for rank in late if _line(cell.ranks[rank])]
    if culprits := in_users_code or late:
        first = culprits[0]
        yield Fault(culprits=tuple(culprits), site=_line(cell.ranks[first]), waited=_seconds_quiet(cell, [first]))


def _step(seen: RankCell) -> str:
    """The step of its exit that a rank is in; empty while it is in the script."""
    if seen.exit is None:
        return ""
    return seen.exit.step


def _seconds_quiet(cell: Cell, ranks: list[int]) -> float:
    """The time since any of these ranks ended a call, or came to another step of its exit."""
    seconds = []
    for seen in only(cell.ranks, ranks).values():
        latest = max(seen.origin, int(seen.events["end"].max(initial=0)))
        if seen.exit:
            latest = max(latest, seen.exit.time)
        seconds.append(seen.seconds_since(latest))
    return min(seconds)


def _line(seen: RankCell) -> Frame | None:
    """Where the main thread stands in the user's code, or else the first other thread."""
    if line := current_line(seen):
        return line
    if threads := users_threads(seen):
        return innermost_of_user(threads[0].frames)
    return None


class _StepWords(NamedTuple):
    what: str
    advice: str


_STEPS = {
    THREADS: _StepWords(
        "joining a thread at exit",
        "Python waits for every thread that is no daemon. Stop it before the script ends, or pass daemon=True.",
    ),
    HOOKS: _StepWords(
        "in an exit hook", "Its stack shows the hook, and what holds it. If it is only slow, raise --timeout."
    ),
    TEARDOWN: _StepWords(
        "in Python's teardown",
        "Destructors run there in no fixed order, and their calls are not traced. Close such objects before the "
        "script ends. If it is only slow, raise --timeout.",
    ),
    "": _StepWords("still in the script", "Its stack shows what holds it. If it is only slow, raise --timeout."),
}
_LIMIT = (
    " JAX ends all processes if they do not exit within {limit:.0f} s of each other: for long work at the end, "
    "call jax.distributed.shutdown() on all ranks before it, or raise shutdown_timeout_seconds."
)


def explain(evidence: Evidence, fault: Fault) -> Explanation:
    cell = evidence.cell
    culprits = only(cell.ranks, fault.culprits)
    sides = sides_doing({rank: Doing(_STEPS[_step(seen)].what, frame=_line(seen)) for rank, seen in culprits.items()})
    summary = f"{subject(culprits, 'does', 'do')} not exit"
    advice = _STEPS[_step(first_value(culprits))].advice
    if fault.others:
        waiting = meetings(cell, at_exit=True)
        sides += sides_doing({rank: Doing(stay.call, frame=stay.frame) for rank, stay in waiting.items()})
        first = first_value(waiting)
        place = "JAX's shutdown barrier" if first.call == JAX_SHUTDOWN else first.call
        summary += f", while {subject(waiting, 'waits', 'wait')} in {place}"
        if first.limit:
            advice += _LIMIT.format(limit=first.limit)
    return Explanation(summary, sides, advice=advice)
