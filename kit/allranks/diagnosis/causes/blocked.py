"""`blocked`: ranks that stay in host code while their peers wait. They may still arrive, so this rests on a timeout."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import Explanation, Fault, Side, first_frame, sides_of
from allranks.diagnosis.state.stacks import current_line
from allranks.diagnosis.waiting.graph import Stall
from allranks.english import label, subject
from allranks.ranges import alike
from allranks.trace.cell import Call
from allranks.trace.entries import Frame
from allranks.trace.records import Kind


def late_ranks(evidence: Evidence) -> Iterator[Fault]:
    for stall in evidence.graph.stalls:
        if running := [rank for rank in stall.culprits if rank not in evidence.graph.gone]:
            yield holding_up(evidence, stall, running, {})


def holding_up(evidence: Evidence, stall: Stall, culprits: Collection[int], own_calls: Mapping[int, Call]) -> Fault:
    waiters = evidence.graph.waiting_for(culprits)
    fault = Fault(culprits=tuple(culprits), calls={**waiters, **own_calls}, others=stall.others, waited=stall.waited)
    fault.site = _doing(evidence, fault.culprits[0])[2] or first_frame(waiters.values())
    first = next(iter(waiters.values()), None)
    if first and first.kind == Kind.COLLECTIVE and first.group_id in evidence.alignments:
        fault.group, fault.position = first.group_id, first.seq
    return fault


_ADVICE = (
    "Its stack shows what holds it, such as an empty queue, a lock or a file. If it is only slow, raise --timeout."
)


def explain(evidence: Evidence, fault: Fault) -> Explanation:
    cell, graph, culprits = evidence.cell, evidence.graph, fault.culprits
    waiting = subject(fault.calls, "waits", "wait")
    if not cell.source.shows_code:
        summary = f"{subject(culprits, 'has', 'have')} not reached the call in which {waiting}"
        advice = "Look at what came after its last call: an early stop, an error, a recompile, or an mpi4py call."
    elif cell.untraced.issuperset(culprits):
        summary = f"{waiting} for {label(culprits)}, whose trace is missing or torn"
        advice = "Without that trace the evidence does not decide whether it ended, died, differs or is busy."
    elif cell.cut == "interrupt" and any(
        graph.stalled(w) < w.seconds / 2 for rank in fault.calls for w in graph.by_rank.get(rank, [])
    ):
        summary = f"{subject(culprits, 'keeps', 'keep')} communicating elsewhere while {waiting}"
        advice = "Nothing shows that it is stuck. If it should have finished, look at what ends its loop."
    else:
        summary = f"{subject(culprits, 'stays', 'stay')} in host code while {waiting}"
        advice = _ADVICE
    return Explanation(summary, sides_of_stall(evidence, fault), advice=advice)


def sides_of_stall(evidence: Evidence, fault: Fault) -> list[Side]:
    doing = {rank: _doing(evidence, rank) for rank in fault.culprits}
    waiters = {rank: call for rank, call in fault.calls.items() if rank not in doing}
    return [*(Side(tuple(ranks), *doing[ranks[0]]) for ranks in alike(doing)), *sides_of(waiters)]


def _doing(evidence: Evidence, rank: int) -> tuple[str, str, Frame | None]:
    if rank in evidence.cell.untraced:
        return "no trace", "", None
    if not evidence.cell.source.shows_code:
        return "no further call in the log", "", None
    now, line = evidence.graph.activities[rank], current_line(evidence.cell.ranks[rank])
    if call := now.compiling:
        return "tracing" if call.kind == Kind.TRACE else "compiling", call.operation.name, line or call.frame
    if call := now.program or now.device:
        return "runs a compiled program", call.operation.name, line or call.frame
    return "in host code", "", line
