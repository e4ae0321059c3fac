"""The panels below the dashboard's timeline.

Each is made of `PanelTable`s, so that one script draws them all and links them to the selection. `model` decides which
panels there are, and `aligned` builds the two that compare collectives.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from allranks.diagnosis.findings import Verdict, Waiting
from allranks.diagnosis.state.stacks import MergedStack
from allranks.diagnosis.waiting.graph import WaitGraph
from allranks.english import joined
from allranks.trace.cell import Call, Cell
from allranks.trace.entries.base import Frame
from allranks.trace.records import Kind
from allranks.views.comms import comms_table
from allranks.views.folds import Fold, short_label
from allranks.views.html import clipped, rows_to_keep
from allranks.views.schema import LineJson, TableJson, TargetJson
from allranks.views.spans import call_key, duration, is_timed, title
from allranks.views.text import MAX_ROWS, frame_row, frames_worth_showing, left_out, place_of
from allranks.views.timeline import Row, Timeline

_MAX_COMPILES = 30
_MAX_TRANSFERS = 30
_MAX_STRAGGLERS = 6
_MAX_FILES = 12
_MAX_SOURCE_LINES = 150
_CONTEXT_LINES = 5
_WHERE_NOBODY_IS_MISSING = {Kind.UNTRACED: "the trace cannot say", Kind.LOCAL: "its own devices"}


@dataclass
class PanelLine:
    """A row of a table. Selecting one of its ranks or calls, or its frame, elsewhere also selects the row."""

    cells: Sequence[str]  # if there are fewer than columns, the last spans the rest
    ranks: Sequence[int] = ()
    frame: Frame | None = None
    keys: Sequence[str] = ()  # the `call_key` of each of its calls
    positions: tuple[int, int] | None = None  # of its first and last collective, in the table's group
    look: str = ""  # divergence, differs, repeated or muted
    share: float = 0.0  # from 0 to 1, drawn as a bar
    calls: Sequence[Call | None] = ()  # those of the last cells, if a click on each selects its own

    def json(self, shown: Mapping[int, int]) -> LineJson:
        line: LineJson = {"cells": [clipped(text, 240) for text in self.cells]}
        ranks = _shown_ranks(self.ranks, shown)
        if ranks:
            line["ranks"] = ranks
        if self.keys:
            line["keys"] = list(self.keys)
        if self.positions:
            line["positions"] = self.positions
        if self.look:
            line["look"] = self.look
        if self.share:
            line["share"] = self.share
        if self.frame:
            line["file"] = clipped(self.frame.file)
            line["line"] = self.frame.line
        if self.calls:
            line["targets"] = [_target(call) for call in self.calls]
        return line


@dataclass
class PanelTable:
    """One table of a panel."""

    header: Sequence[str]
    lines: list[PanelLine]
    caption: str = ""
    footer: str = ""
    lane: str = ""  # the id of the group whose collectives it lists
    columns: Sequence[Sequence[int]] = ()  # if the last columns stand for ranks, the ranks of each

    def add_to_footer(self, remark: str) -> None:
        self.footer = joined(", ", [self.footer, remark])

    def json(self, shown: Mapping[int, int]) -> TableJson:
        """Return the table for the scripts. `shown` maps each rank to the rank that the timeline draws in its place."""
        columns: list[list[int]] = [[] for _ in range(len(self.header) - len(self.columns))]
        for ranks in self.columns:
            columns.append(_shown_ranks(ranks, shown))
        return {
            "header": list(self.header),
            "lines": [line.json(shown) for line in self.lines],
            "caption": clipped(self.caption, 1_000),
            "footer": self.footer,
            "lane": self.lane,
            "columns": columns,
        }


def _target(call: Call | None) -> TargetJson:
    if call is None:
        return {}
    target: TargetJson = {"key": call_key(call)}
    if call.frame:
        target["file"], target["line"] = clipped(call.frame.file), call.frame.line
    return target


def _shown_ranks(ranks: Iterable[int], shown: Mapping[int, int]) -> list[int]:
    return sorted({shown[rank] for rank in ranks if rank in shown})


def stack_tables(cell: Cell, stacks: Sequence[MergedStack], *, live: bool) -> list[PanelTable]:
    """Make one table for each stack. `live` says that the cell still runs."""
    tables = [_stack_table(stack, _age(cell, stack, live=live)) for stack in stacks[:MAX_ROWS]]
    if tables:
        tables[-1].footer = left_out(len(stacks), MAX_ROWS, "stack")
    return tables


def _age(cell: Cell, stack: MergedStack, *, live: bool) -> str:
    """Say when the oldest of the merged stacks was taken."""
    ages = []
    has_a_death = False
    for rank in stack.ranks:
        seen = cell.ranks[rank]
        if seen.stack:
            ages.append(max(0, seen.now - seen.stack.time) / 1e9)
        if seen.death:
            has_a_death = True
    if not ages or not cell.source.shows_times:
        return ""
    if live and not has_a_death:
        return f"taken {max(ages):,.1f} s ago"
    return f"taken {max(ages):,.1f} s before the trace ends"


def _stack_table(stack: MergedStack, age: str) -> PanelTable:
    lines = []
    for frame in frames_worth_showing(stack.frames):
        line = PanelLine(frame_row(frame), stack.ranks, frame)
        if not frame.user:
            line.look = "muted"
        lines.append(line)
    whose = short_label(stack.ranks, 60)
    if stack.thread:
        whose += f", thread {stack.thread}"
    return PanelTable([], lines, caption=joined(", ", [whose, age, "innermost first"]))


def waiting_table(verdict: Verdict) -> PanelTable:
    """List who waits for whom, and in which call."""
    waits, timed = verdict.waiting, is_timed(verdict.evidence.cell)
    header = ["who", "for whom", "in", "line"]
    if timed:
        header.append("so far")
    lines = []
    for wait in waits[:MAX_ROWS]:
        cells = [short_label(wait.ranks), _awaited(verdict.evidence.graph, wait), wait.what, place_of(wait.frame)]
        if timed:
            cells.append(duration(wait.seconds))
        lines.append(PanelLine(cells, wait.ranks, wait.frame))
    return PanelTable(header, lines, footer=left_out(len(waits), MAX_ROWS, "group"))


def _awaited(graph: WaitGraph, waiting: Waiting) -> str:
    """Name the ranks that have yet to come, and those that came with another call."""
    parts = []
    if waiting.awaited:
        parts.append(short_label(waiting.awaited))
    call = _call_of(graph, waiting)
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


def straggler_table(waited_for: Mapping[int, float]) -> PanelTable:
    """List the ranks for which the others waited longest. `waited_for` has the seconds, by rank."""
    late = [rank for rank, seconds in waited_for.items() if seconds > 0]
    late.sort(key=lambda rank: waited_for[rank], reverse=True)
    lines = []
    for rank in late[:_MAX_STRAGGLERS]:
        seconds = waited_for[rank]
        lines.append(PanelLine([f"rank {rank}", duration(seconds)], [rank], share=seconds / waited_for[late[0]]))
    return PanelTable(["rank", "others waited for it"], lines, footer=left_out(len(late), len(lines), "rank"))


def communication_table(cell: Cell) -> PanelTable:
    """List what `%ranks comms` prints, without the code, which a click shows."""
    table = comms_table(cell)
    kept = [heading != "code" for heading in table.header]
    lines = []
    for index in rows_to_keep(len(table.rows), table.marked, _MAX_TRANSFERS):
        line = PanelLine(list(itertools.compress(table.rows[index], kept)), frame=table.frames[index])
        if index in table.marked:
            line.look = "differs"
        lines.append(line)
    header = list(itertools.compress(table.header, kept))
    return PanelTable(header, lines, table.caption, left_out(len(table.rows), len(lines), "row"))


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


def compile_table(timeline: Timeline) -> PanelTable:
    """List what was compiled, or only traced again. Repeats with a reason come first, and then the slowest."""
    grouped: dict[tuple[_CompileKey, int], list[_Compiles]] = defaultdict(list)
    for row in timeline.rows:
        for key, compiles in _compiles_of_row(timeline.cell, row).items():
            grouped[key, compiles.times].append(compiles)
    groups = sorted(grouped.values(), key=lambda group: (not group[0].first.operation.reason, -_longest(group)))
    header = ["ranks", "function", "line", "time", "why again"]
    lines = [_compile_line(group) for group in groups[:_MAX_COMPILES]]
    return PanelTable(header, lines, footer=left_out(len(groups), _MAX_COMPILES, "compile"))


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
    return PanelLine(cells, ranks, call.frame, keys)


def source_tables(
    cell: Cell, site: Frame | None, notes: Mapping[Frame, str], others: Iterable[Frame]
) -> list[PanelTable]:
    """Show the user's files that the other panels point into, one table each.

    `site` is the line of the divergence, whose file comes first. `notes` stand beside their lines, and `others` are
    further lines that must be visible.
    """
    frames = [*notes, *others]
    if site:
        frames.insert(0, site)
    files: dict[str, dict[int, Frame]] = defaultdict(dict)
    for frame in frames:
        if frame.user:
            files[frame.file].setdefault(frame.line, frame)
    return [_source_table(cell, file, files[file], site, notes) for file in list(files)[:_MAX_FILES]]


def _source_table(
    cell: Cell, file: str, frames: Mapping[int, Frame], site: Frame | None, notes: Mapping[Frame, str]
) -> PanelTable:
    notes_by_line = {frame.line: note for frame, note in notes.items() if frame.file == file}
    looks = dict.fromkeys(notes_by_line, "differs")
    if site and site.file == file:
        looks[site.line] = "divergence"
    excerpt = _excerpt(cell.tables.sources.get(file, ""), frames)
    lines: list[PanelLine] = []
    for number, code in excerpt.items():
        if lines and number - 1 not in excerpt:
            lines.append(PanelLine(["⋮", "", ""]))
        cells = [str(number), code, notes_by_line.get(number, "")]
        lines.append(PanelLine(cells, frame=frames.get(number), look=looks.get(number, "")))
    return PanelTable([], lines, caption=file)


def _excerpt(source: str, frames: Mapping[int, Frame]) -> dict[int, str]:
    """Return the code to show, by line number and in order. Of a long file, that is only the lines near `frames`."""
    code = {number: frame.code for number, frame in frames.items()}
    if source:
        code.update(enumerate(source.rstrip("\n").split("\n"), start=1))
    numbers = list(code)
    if len(code) > _MAX_SOURCE_LINES:
        near = list(frames)  # these come first, since a click in another panel may select any of them
        for line in frames:
            near.extend(range(line - _CONTEXT_LINES, line + _CONTEXT_LINES + 1))
        numbers = [number for number in dict.fromkeys(near) if number in code][:_MAX_SOURCE_LINES]

    def is_blank(number: int) -> bool:
        return not code[number] and number not in frames

    return {number: code[number].rstrip() for number in itertools.dropwhile(is_blank, sorted(numbers))}
