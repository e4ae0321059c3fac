"""Carry out what a verdict means for the calls that the guard holds.

The arbiter holds JAX's launches and barriers. MPI ranks vote among themselves, and get their orders from their agents.
"""

from __future__ import annotations

from allranks.cluster.supervisor.running_cell import RunningCell
from allranks.diagnosis.findings import Finding, Verdict
from allranks.diagnosis.pairing.digests import settled_disputes
from allranks.diagnosis.timing import grace
from allranks.diagnosis.timing.outlook import is_failure
from allranks.diagnosis.waiting.holds import to_let_through
from allranks.diagnosis.waiting.waits import Wait
from allranks.protocol.agent import CompileAlone, HaltMpi, ReleaseMpi
from allranks.trace.cell import Call
from allranks.trace.records import Flag, Halt, Kind, State

_ALONE_SECONDS = 0.3  # a small program with nothing to tune is ready by then, and need not be compiled twice
_VOTING_SECONDS = 2.0


def let_through(cell: RunningCell, verdict: Verdict) -> None:
    """End the holds and compilations that only keep the ranks from going on."""
    arbiter, graph = cell.ranks.arbiter, verdict.evidence.graph
    for call in _held_for_rounding(verdict):
        arbiter.accept(call.rank, call.group_id, call.serial)

    for wait in grace.may_compile_alone(graph):
        if wait.seconds > _ALONE_SECONDS:
            cell.agents.order([wait.rank], CompileAlone(wait.call.serial))

    calls = graph.releasable if verdict.findings else to_let_through(graph)
    for call in calls:
        if call.flags & Flag.LAUNCH:
            arbiter.release(call.rank, call.group_id, call.serial)
        else:
            cell.agents.order([call.rank], ReleaseMpi(call.serial))


def _held_for_rounding(verdict: Verdict) -> list[Call]:
    """One rank's call of each launch that is held for its values, in which the diagnosis finds no fault."""
    held = {}
    for wait in verdict.evidence.graph.live:
        if wait.call.state == State.HELD:
            held[wait.call.group_id, wait.call.seq] = wait.call
    faulty_groups = {finding.group for finding in verdict.findings}
    calls = []
    for group, position in settled_disputes(verdict.evidence.cell):
        if (group, position) in held and group not in faulty_groups:
            calls.append(held[group, position])
    return calls


def refuse(cell: RunningCell, verdict: Verdict) -> set[int]:
    """Refuse the calls of the findings, and return the ranks that this frees from the guard.

    Only calls that can never succeed are refused, so that no peer can have been told to go.
    """
    freed = set()
    for finding in verdict.findings:
        for wait in verdict.evidence.graph.live:
            if _can_never_succeed(wait, finding):
                _refuse(cell, wait.call)
                if wait.call.state == State.HELD:
                    freed.add(wait.rank)
    return freed


def _can_never_succeed(wait: Wait, finding: Finding) -> bool:
    call = wait.call
    if finding.marks.get(call.rank) != call.start or call.state == State.REFUSED:
        return False
    if finding.waited is not None:
        return False
    return bool(wait.missing) or not is_failure(finding)


def _refuse(cell: RunningCell, call: Call) -> None:
    is_launch = bool(call.flags & Flag.LAUNCH)
    if not is_launch and call.kind not in (Kind.BARRIER, Kind.KEY):
        cell.agents.order([call.rank], HaltMpi(Halt.CANCEL), seconds=0)
    elif call.state == State.HELD:
        vote = call.serial if is_launch else call.seq
        cell.ranks.arbiter.refuse(call.rank, call.group_id, vote)


def refuse_all(cell: RunningCell) -> None:
    """Refuse all held and later calls, without refusing one rank a call that another has entered."""
    cell.ranks.arbiter.close_cell(cell.number)
    if cell.ranks.options.runtime == "mpi":
        # First stop new votes, and let those that can succeed do so.
        cell.order_all(HaltMpi(Halt.FREEZE))
        cell.wait_until(lambda: not grace.is_voting(cell.graph_now()), _VOTING_SECONDS)
        cell.order_all(HaltMpi(Halt.CANCEL))
