"""`mismatch`: a rank's child process joins the job under its parent's id, and JAX ends all ranks for it."""

from __future__ import annotations

from collections.abc import Iterator

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import Doing, Explanation, Fault, sides_doing, sides_of
from allranks.diagnosis.grouping import first_value
from allranks.english import label
from allranks.runtimes.known_errors import recognise
from allranks.runtimes.known_errors.starting import SAME_ID
from allranks.runtimes.messages import classify, shorten
from allranks.trace.cell import Cell, RankCell
from allranks.trace.entries.base import Frame, innermost_of_user
from allranks.trace.entries.process import Message
from allranks.trace.entries.startup import JAX_INIT, Child

SPAWN_ADVICE = (
    "A worker that multiprocessing spawns, as data loaders do, imports the script again. Move the call of initialize, "
    'and all that uses JAX\'s devices, under `if __name__ == "__main__":`.'
)
_FORK_ADVICE = "Call initialize only in the process that the launcher has started, and not in its workers."


def repeating_children(cell: Cell) -> dict[int, Child]:
    """By rank, a child that is known to call `initialize` as its parent does."""
    found = {}
    for rank, seen in cell.ranks.items():
        for child in seen.children:
            if child.initialize and _has_parents_id(seen, child):
                found[rank] = child
    return found


def _has_parents_id(seen: RankCell, child: Child) -> bool:
    """A program may also fork the other processes of its job, each with an id of its own."""
    if not child.is_forked:
        return True
    join = seen.joins.get(JAX_INIT)
    return join is not None and (join.rank, join.coordinator) == (child.process_id, child.coordinator)


def second_processes(evidence: Evidence) -> Iterator[Fault]:
    """Ranks under whose id a second process has joined while they lived, or that are awaited while one tries to."""
    cell = evidence.cell
    repeating = tuple(repeating_children(cell))
    if any(map(_complaints, cell.ranks.values())):
        if culprits := _accused_alive(cell) or repeating:
            yield _fault(cell, culprits)
        return
    for stall in evidence.graph.stalls:
        if culprits := tuple(rank for rank in stall.culprits if rank in repeating):
            fault = _fault(cell, culprits)
            fault.calls, fault.waited = evidence.graph.waiting_for(culprits), stall.waited
            yield fault


def _complaints(seen: RankCell) -> list[Message]:
    """The lines in a rank's error output that tell of an id which was taken twice."""
    return [message for message in seen.messages if recognise(message.text) is SAME_ID]


def _accused_in(seen: RankCell) -> set[int]:
    ranks: set[int] = set()
    for message in _complaints(seen):
        ranks |= classify(message.text).ranks
    return ranks


def _accused_alive(cell: Cell) -> tuple[int, ...]:
    """The ranks whose id was taken, but not by a restart after their death: they heard of it, or had a child."""
    accused: set[int] = set()
    for seen in cell.ranks.values():
        accused |= _accused_in(seen)
    alive = []
    for rank, seen in cell.ranks.items():
        if rank not in accused or not seen.has_joined or seen.restarted:
            continue
        if rank in _accused_in(seen) or any(child.initialize for child in seen.children):
            alive.append(rank)
    return tuple(alive)


def _fault(cell: Cell, culprits: tuple[int, ...]) -> Fault:
    return Fault(culprits=culprits, others=list(cell.ranks), site=_call_of_initialize(cell, culprits[0]))


def _call_of_initialize(cell: Cell, rank: int) -> Frame | None:
    if child := repeating_children(cell).get(rank):
        return child.initialize
    return innermost_of_user(cell.ranks[rank].joins[JAX_INIT].frames)


def explain(evidence: Evidence, fault: Fault) -> Explanation:
    cell = evidence.cell
    children = {rank: child for rank, child in repeating_children(cell).items() if rank in fault.culprits}
    details = []
    for seen in cell.ranks.values():
        if complaints := _complaints(seen):
            details.append(f"In the job's error output: {shorten(complaints[0].text)}")
            break

    starts = {}
    for rank in fault.culprits:
        for child in cell.ranks[rank].children:
            if child.started_at:
                starts[rank] = Doing("started a worker", frame=child.started_at)
    if not children:
        joins = {rank: Doing("joined", frame=_call_of_initialize(cell, rank)) for rank in fault.culprits}
        summary = f"a second process joined the job as {label(fault.culprits)}"
        return Explanation(summary, [*sides_doing(joins), *sides_doing(starts)], details, SAME_ID.advice)

    calls = {rank: Doing("its child calls initialize", frame=child.initialize) for rank, child in children.items()}
    return Explanation(
        f"a child process of {label(children)} joins the job under its parent's process_id",
        [*sides_doing(starts), *sides_doing(calls), *sides_of(fault.calls)],
        details,
        _FORK_ADVICE if first_value(children).is_forked else SPAWN_ADVICE,
    )
