"""`crash`: a process died.

Deaths are ordered by the time since the cell began. All ranks begin together, so no two clocks need to agree.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator

from allranks.diagnosis.alignment import align
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import Explanation, Failure, Fault, Side, first_frame, sides_of
from allranks.diagnosis.waits import Waits
from allranks.trace.cell import Call, Cell, RankCell
from allranks.trace.entries import innermost_of_user
from allranks.trace.ranges import alike, label
from allranks.trace.records import Kind

_TOGETHER_SECONDS = 2.0
_HUNG_SECONDS = 5.0


def seconds_to_failure(seen: RankCell) -> float:
    return min(entry.time - seen.origin for entry in (seen.returned, seen.death) if entry) / 1e9


def without_deaths_from_outside(cell: Cell) -> Cell:
    """Where a job that had long hung was killed as a whole, the hang is the finding."""
    running = [seen for seen in cell.ranks.values() if not seen.ended]
    times = [(seen.death.time - seen.origin) / 1e9 for seen in running if seen.death and not seen.death.how]
    if len(times) < max(len(running), min(2, cell.size)) or max(times) - min(times) > _TOGETHER_SECONDS:
        return cell
    if not any(wait.seconds >= _HUNG_SECONDS for wait in Waits(cell, align(cell)).all):
        return cell
    ranks = {rank: dataclasses.replace(seen, death=None) for rank, seen in cell.ranks.items()}
    note = "All ranks then died together. The trace cannot tell what ended the job."
    return dataclasses.replace(cell, ranks=ranks, cut=cell.cut or "timeout", problems=(*cell.problems, note))


def first_deaths(evidence: Evidence) -> Iterator[Fault]:
    """Of ranks that neither waited for a peer nor had already parted from one."""
    explained = evidence.parted | {wait.rank for wait in evidence.graph.all if wait.missing}
    return _fault(evidence, [rank for rank in evidence.cell.ranks if rank not in explained], Failure)


def any_deaths(evidence: Evidence) -> Iterator[Fault]:
    return _fault(evidence, evidence.cell.ranks, Fault)


def _fault(evidence: Evidence, candidates: Collection[int], kind: type[Fault]) -> Iterator[Fault]:
    ranks = evidence.cell.ranks
    deaths = {r: death for r in candidates if (death := ranks[r].death) and (ranks[r].stopped or not ranks[r].error)}
    if not deaths:
        return
    # A launcher kills the rest when one rank dies, and JAX aborts them later: keep those that went first.
    times = {rank: (death.time - ranks[rank].origin) / 1e9 for rank, death in deaths.items()}
    limit = min(times.values()) + _TOGETHER_SECONDS
    first = [rank for rank in deaths if times[rank] <= limit]
    culprits = [rank for rank in first if deaths[rank].how] or first
    waiters, dead = held_up_by(evidence, culprits), set(culprits)
    own_calls = (wait.call for wait in evidence.graph.all if wait.rank in dead)
    site = innermost_of_user(deaths[culprits[0]].frames) or first_frame(own_calls)
    yield kind(culprits=tuple(culprits), calls=waiters, others=culprits, site=site)


def held_up_by(evidence: Evidence, failed: Collection[int]) -> dict[int, Call]:
    """The calls of those that wait for the failed ranks, or are in a call that they entered together."""
    gone, graph = set(failed), evidence.graph
    entered = (wait.call for wait in reversed(graph.all) if not wait.missing and wait.rank not in gone)
    shared = {c.rank: c for c in entered if c.kind == Kind.UNTRACED or not gone.isdisjoint(c.group.members)}
    return shared | graph.waiting_for(failed)


_ADVICE = (
    "A process that dies without a word has most often run out of memory or hit a limit of the scheduler: "
    "see dmesg or sacct. Errors that the other ranks print after this only follow from it."
)


def explain(evidence: Evidence, fault: Fault) -> Explanation:
    cell = evidence.cell
    deaths = {rank: death for rank in fault.culprits if (death := cell.ranks[rank].death)}
    first = deaths[fault.culprits[0]]
    ways = {rank: (death.how or "died", "", innermost_of_user(death.frames)) for rank, death in deaths.items()}
    details = [f"Rank {rank} wrote: {m.text}" for rank in fault.culprits[:2] for m in cell.ranks[rank].messages[-2:]]
    if len(deaths) > 1 and not first.how:
        details.append(f"{label(deaths).capitalize()} died together: any may have been first.")
    if first.frames:
        advice = "The fault is in native code below this line."
    elif unseen := cell.untraced - deaths.keys():
        advice = f"The trace of {label(unseen)} is missing or torn, so the evidence does not decide what failed first."
    else:
        advice = _ADVICE
    sides = [*(Side(tuple(ranks), *ways[ranks[0]]) for ranks in alike(ways)), *sides_of(fault.calls)]
    return Explanation(f"{label(deaths)} died: {first.how}".removesuffix(": "), sides, details, advice)
