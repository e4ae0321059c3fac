"""Read from the verdict on a running cell the few facts that its timeouts depend on."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable

from allranks.diagnosis.findings import Finding, Verdict
from allranks.diagnosis.state.activity import seconds_without_progress
from allranks.diagnosis.state.lifecycle import is_exiting, is_idle
from allranks.diagnosis.timing.timeouts import NOTICE_SECONDS, Outlook, StopReason
from allranks.diagnosis.waiting.graph import WaitGraph
from allranks.trace.cause import FAILURES
from allranks.trace.cell import Cell


def outlook_of(verdict: Verdict, unfinished: Collection[int]) -> Outlook:
    """Sum a verdict up for `timeouts.next_actions`. `unfinished` are the ranks that still run the cell."""
    cell, graph = verdict.evidence.cell, verdict.evidence.graph
    suspected_for = None
    if verdict.suspicion:
        suspected_for = verdict.suspicion.waited or 0.0
    compiling = _compiling_ranks(graph)
    return Outlook(
        stop=_reason_to_stop(verdict),
        has_findings=bool(verdict.findings),
        longest_wait=max((waiting.seconds for waiting in verdict.waiting), default=0.0),
        suspected_for=suspected_for,
        has_stragglers=not verdict.waiting and _has_stragglers(cell),
        quiet=_seconds_of_quiet(cell, cell.ranks),
        unfinished_quiet=_seconds_of_quiet(cell, cell.ranks.keys() & unfinished),
        compiling=compiling,
        is_busy_compiling=_is_any_busy(cell, compiling),
    )


def is_failure(finding: Finding) -> bool:
    """Whether a rank raised or died, as opposed to ranks that differ or wait."""
    return finding.cause in FAILURES and finding.position is None


def _reason_to_stop(verdict: Verdict) -> StopReason | None:
    """Every finding stops a cell, except a failure that holds no other rank up."""
    for finding in verdict.findings:
        if is_failure(finding):
            if _holds_others_up(finding, verdict.evidence.graph):
                return StopReason.FINDING
        elif finding.waited is None:
            return StopReason.FINDING
        else:
            return StopReason.TIMEOUT
    return None


def _holds_others_up(failure: Finding, graph: WaitGraph) -> bool:
    for rank in failure.marks:
        for wait in graph.by_rank.get(rank, []):
            if wait.missing or graph.stalled(wait) > NOTICE_SECONDS:
                return True
    return False


def _has_stragglers(cell: Cell) -> bool:
    """Whether some ranks have ended their code, while others are still in theirs, or in their exit."""
    returned = 0
    for seen in cell.ranks.values():
        if is_exiting(seen):
            return True
        if seen.returned is not None:
            returned += 1
    return 0 < returned < len(cell.ranks)


def _seconds_of_quiet(cell: Cell, ranks: Iterable[int]) -> float:
    return min((seconds_without_progress(cell.ranks[rank]) for rank in ranks), default=math.inf)


def _compiling_ranks(graph: WaitGraph) -> frozenset[int]:
    ranks = set()
    for rank, now in graph.activities.items():
        if now.compiling and not graph.cell.ranks[rank].death:
            ranks.add(rank)
    return frozenset(ranks)


def _is_any_busy(cell: Cell, ranks: Iterable[int]) -> bool:
    for rank in ranks:
        seen = cell.ranks[rank]
        if seen.stack and not is_idle(seen):
            return True
    return False
