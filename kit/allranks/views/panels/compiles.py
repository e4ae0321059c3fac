"""The panel of the compilations."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from allranks.trace.cell import Call, Cell
from allranks.trace.entries.base import Frame
from allranks.trace.records import Kind
from allranks.views.folds import Fold, short_label
from allranks.views.panels.parts import Panel, PanelLine, PanelTable
from allranks.views.rows import Row
from allranks.views.spans import call_key, duration, title
from allranks.views.text import left_out, place_of
from allranks.views.timeline import Timeline

_MAX_COMPILES = 30


class _CompileKey(NamedTuple):
    kind: int  # TRACE or COMPILE
    function: str
    reason: str
    frame: Frame | None


@dataclass
class _Compiles:
    """The compiles, or traces, of one fold that have the same key."""

    fold: Fold
    first: Call
    times: int = 0
    nanoseconds: int = 0


def compiles_panel(timeline: Timeline) -> Panel:
    """List what was compiled, or only traced again. Repeats with a reason come first, and then the slowest."""
    grouped: dict[tuple[_CompileKey, int], list[_Compiles]] = defaultdict(list)
    for row in timeline.rows:
        for key, compiles in _compiles_of_row(timeline.cell, row).items():
            grouped[key, compiles.times].append(compiles)
    groups = sorted(grouped.values(), key=lambda group: (not group[0].first.operation.reason, -_longest(group)))
    header = ["ranks", "function", "line", "time", "why again"]
    lines = [_compile_line(group) for group in groups[:_MAX_COMPILES]]
    table = PanelTable(header, lines, footer=left_out(len(groups), _MAX_COMPILES, "compile"))
    table.mention_unread_records(timeline.cell)
    return Panel("compiles", "Compiles", [table])


def _compiles_of_row(cell: Cell, row: Row) -> dict[_CompileKey, _Compiles]:
    events = row.seen.events
    kinds = events["kind"][row.spans["event"]]
    found: dict[_CompileKey, _Compiles] = {}
    for start, end, _, event in row.spans[np.isin(kinds, (Kind.TRACE, Kind.COMPILE))].tolist():
        call = cell.call(row.seen.rank, events[event])
        if call.kind == Kind.TRACE and not call.operation.reason:
            continue
        key = _CompileKey(call.kind, call.operation.name, call.operation.reason, call.frame)
        compiles = found.setdefault(key, _Compiles(row.fold, call))
        compiles.times += 1
        compiles.nanoseconds += end - start
    # A trace that led to a compile needs no line of its own.
    for key in list(found):
        if key.kind == Kind.COMPILE:
            found.pop(key._replace(kind=Kind.TRACE), None)
    return found


def _longest(group: Sequence[_Compiles]) -> float:
    return max(compiles.nanoseconds for compiles in group) / 1e9


def _compile_line(group: Sequence[_Compiles]) -> PanelLine:
    """Make one line for the folds that compiled the same thing equally often."""
    ranks: list[int] = []
    for compiles in group:
        if compiles.fold.mixed:
            ranks.append(compiles.fold.shown)  # its other ranks may have done something else
        else:
            ranks.extend(compiles.fold.ranks)
    ranks.sort()
    call, times = group[0].first, group[0].times
    name = call.operation.name
    if call.kind == Kind.TRACE:
        name = title(call)
    if times > 1:
        name += f" x {times}"
    cells = [short_label(tuple(ranks)), name, place_of(call.frame), duration(_longest(group)), call.operation.reason]
    keys = sorted({call_key(compiles.first) for compiles in group})
    return PanelLine(cells, ranks, call.frame, keys, call=call)
