"""`blocked`: ranks that stay in host code while their peers wait. They may still arrive, so this rests on a timeout."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import Doing, Explanation, Fault, Side, first_frame, sides_doing, sides_of
from allranks.diagnosis.grouping import first_value, without
from allranks.diagnosis.state.stacks import current_line
from allranks.diagnosis.waiting.graph import Stall
from allranks.english import label, subject
from allranks.trace.cell import Call
from allranks.trace.records import Kind


def late_ranks(evidence: Evidence) -> Iterator[Fault]:
    """Ranks at the end of a chain of waits that are still running."""
    for stall in evidence.graph.stalls:
        if running := [rank for rank in stall.culprits if rank not in evidence.graph.gone]:
            yield fault_of_stall(evidence, stall, running, {})


def fault_of_stall(evidence: Evidence, stall: Stall, culprits: Collection[int], own_calls: Mapping[int, Call]) -> Fault:
    """The fault in which `culprits` keep others waiting. `own_calls` are those that the culprits are in, by rank."""
    waiters = evidence.graph.waiting_for(culprits)
    fault = Fault(culprits=tuple(culprits), calls={**waiters, **own_calls}, others=stall.others, waited=stall.waited)
    fault.site = _doing(evidence, fault.culprits[0]).frame or first_frame(waiters.values())
    if waiters:
        call = first_value(waiters)
        if call.kind == Kind.COLLECTIVE and call.group_id in evidence.alignments:
            fault.group, fault.position = call.group_id, call.seq
    return fault


_ADVICE = (
    "Its stack shows what holds it, such as an empty queue, a lock or a file. If it is only slow, raise --timeout."
)


def explain(evidence: Evidence, fault: Fault) -> Explanation:
    cell, culprits = evidence.cell, fault.culprits
    waiting = subject(fault.calls, "waits", "wait")
    if not cell.source.shows_code:
        summary = f"{subject(culprits, 'has', 'have')} not reached the call in which {waiting}"
        advice = "Look at what came after its last call: an early stop, an error, a recompile, or an mpi4py call."
    elif cell.untraced.issuperset(culprits):
        summary = f"{waiting} for {label(culprits)}, whose trace is missing or damaged"
        advice = "Without that trace the evidence does not decide whether it ended, died, differs or is busy."
    elif cell.cut == "interrupt" and _saw_progress(evidence, fault):
        summary = f"{subject(culprits, 'keeps', 'keep')} communicating elsewhere while {waiting}"
        advice = "Nothing shows that it is stuck. If it should have finished, look at what ends its loop."
    else:
        summary = f"{subject(culprits, 'stays', 'stay')} in host code while {waiting}"
        advice = _ADVICE
    return Explanation(summary, sides_of_stall(evidence, fault), advice=advice)


def _saw_progress(evidence: Evidence, fault: Fault) -> bool:
    """Whether the awaited ranks were communicating for most of some wait."""
    graph = evidence.graph
    for rank in fault.calls:
        for wait in graph.by_rank.get(rank, []):
            if graph.stalled(wait) < wait.seconds / 2:
                return True
    return False


def sides_of_stall(evidence: Evidence, fault: Fault) -> list[Side]:
    """What the culprits do, and then the calls of those that wait for them."""
    doings = {rank: _doing(evidence, rank) for rank in fault.culprits}
    return [*sides_doing(doings), *sides_of(without(fault.calls, fault.culprits))]


def _doing(evidence: Evidence, rank: int) -> Doing:
    if rank in evidence.cell.untraced:
        return Doing("no trace")
    if not evidence.cell.source.shows_code:
        return Doing("no further call in the log")
    now = evidence.graph.activities[rank]
    line = current_line(evidence.cell.ranks[rank])
    call = now.compiling or now.program or now.device
    if call is None:
        return Doing("in host code", frame=line)
    if call is not now.compiling:
        what = "runs a compiled program"
    elif call.kind == Kind.TRACE:
        what = "tracing"
    else:
        what = "compiling"
    return Doing(what, call.function, line or call.frame)
