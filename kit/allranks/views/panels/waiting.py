"""The panel of the open waits."""

from __future__ import annotations

from allranks.diagnosis.findings import Verdict, Waiting
from allranks.diagnosis.waiting.graph import WaitGraph
from allranks.trace.cell import Call
from allranks.trace.records import Kind
from allranks.views.folds import short_label
from allranks.views.panels.parts import Panel, PanelLine, PanelTable
from allranks.views.spans import duration, is_timed
from allranks.views.text import MAX_ROWS, left_out, place_of

_WHERE_NOBODY_IS_MISSING = {Kind.UNTRACED: "the trace cannot say", Kind.LOCAL: "its own devices"}


def waiting_panel(verdict: Verdict) -> Panel:
    """List who waits for whom, and in which call."""
    waits, timed = verdict.waiting, is_timed(verdict.evidence.cell)
    graph = verdict.evidence.graph
    header = ["who", "for whom", "in", "line"]
    if timed:
        header.append("so far")
    lines = []
    for wait in waits[:MAX_ROWS]:
        call = _call_of(graph, wait)
        cells = [short_label(wait.ranks), _awaited(graph, wait, call), wait.what, place_of(wait.frame)]
        if timed:
            cells.append(duration(wait.seconds))
        lines.append(PanelLine(cells, wait.ranks, wait.frame, call=call))
    table = PanelTable(header, lines, footer=left_out(len(waits), MAX_ROWS, "group"))
    return Panel("waiting", "Who waits for whom", [table])


def _awaited(graph: WaitGraph, waiting: Waiting, call: Call | None) -> str:
    """Name the ranks that have yet to come, and those that came with another call."""
    parts = []
    if waiting.awaited:
        parts.append(short_label(waiting.awaited))
    if call:
        others = tuple(rank for rank in graph.at_other_calls(call) if rank not in waiting.awaited)
        if others:
            parts.append(f"{short_label(others)}, at a different call")
    if parts:
        return "; ".join(parts)
    if call and call.kind in _WHERE_NOBODY_IS_MISSING:
        return _WHERE_NOBODY_IS_MISSING[call.kind]
    return "all have arrived"


def _call_of(graph: WaitGraph, waiting: Waiting) -> Call | None:
    """Find the call in which the first of these ranks waits."""
    for wait in graph.by_rank.get(waiting.ranks[0], []):
        if (wait.call.describe(), wait.call.frame) == (waiting.what, waiting.frame):
            return wait.call
    return None
