"""The small panels of the dashboard. All are tables, so that one script draws and links them."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from allranks.diagnosis.findings import MergedStack, Waiting
from allranks.trace.cell import Call, Cell
from allranks.trace.entries import Frame
from allranks.trace.records import Kind
from allranks.views.folds import Fold, short_label
from allranks.views.html import clipped
from allranks.views.spans import call_key, duration, title
from allranks.views.text import MAX_ROWS, counted, telling
from allranks.views.timeline import Json, Timeline

_MAX_COMPILES = 30
_MAX_STRAGGLERS = 6
_MAX_FILES = 6
_MAX_LINES = 150


@dataclass
class Line:
    """A row of a table, and what it is about: a selection of any of that selects the row."""

    cells: Sequence[str]  # where there are fewer than columns, the last spans the rest
    ranks: Sequence[int] = ()
    frame: Frame | None = None
    keys: Sequence[str] = ()  # of calls
    positions: tuple[int, int] | None = None  # the first and the last, in the table's lane
    look: str = ""  # divergence, differs, repeated or muted
    share: float = 0.0  # drawn as a bar


@dataclass
class PanelTable:
    header: Sequence[str]
    lines: list[Line]
    caption: str = ""
    footer: str = ""
    lane: str = ""
    columns: Sequence[Sequence[int]] = field(default_factory=tuple)  # the ranks of each of the last columns

    def json(self, shown: Mapping[int, int]) -> Json:
        """`shown` gives, for each rank, the one that stands for it in the timeline."""

        def folded(ranks: Iterable[int]) -> list[int]:
            return sorted({shown[rank] for rank in ranks if rank in shown})

        def line_json(line: Line) -> Json:
            place = {"file": clipped(line.frame.file), "line": line.frame.line} if line.frame else {}
            fields = vars(line) | {"cells": [clipped(text, 240) for text in line.cells], "ranks": folded(line.ranks)}
            return {name: value for name, value in fields.items() if value and name != "frame"} | place

        return {
            "header": self.header,
            "lines": [line_json(line) for line in self.lines],
            "caption": clipped(self.caption, 160),
            "footer": self.footer,
            "lane": self.lane,
            "columns": [[]] * (len(self.header) - len(self.columns)) + [folded(ranks) for ranks in self.columns],
        }


def left_out(total: int, shown: int, noun: str) -> str:
    return f"and {counted(total - shown, 'more ' + noun)}" if total > shown else ""


def stack_tables(stacks: Sequence[MergedStack]) -> list[PanelTable]:
    tables = []
    for stack in stacks[:MAX_ROWS]:
        lines = [
            Line([str(f), f.function, f.code.strip()], stack.ranks, f, look="" if f.user else "muted")
            for f in telling(stack.frames)
        ]
        thread = f", thread {stack.thread}" if stack.thread else ""
        tables.append(PanelTable([], lines, f"{short_label(stack.ranks, 60)}{thread}, innermost first"))
    if tables:
        tables[-1].footer = left_out(len(stacks), MAX_ROWS, "stack")
    return tables


def waiting_table(waits: Sequence[Waiting], timed: bool) -> PanelTable:
    header = ["who", "for whom", "in", "line", *(["so far"] if timed else [])]
    lines = []
    for wait in waits[:MAX_ROWS]:
        whom = short_label(wait.awaited) if wait.awaited else "all have arrived"
        cells = [short_label(wait.ranks), whom, wait.what, str(wait.frame or ""), duration(wait.seconds)]
        lines.append(Line(cells[: len(header)], wait.ranks, wait.frame))
    return PanelTable(header, lines, footer=left_out(len(waits), MAX_ROWS, "group"))


def straggler_table(waited_for: Mapping[int, float]) -> PanelTable:
    late = sorted(((seconds, rank) for rank, seconds in waited_for.items() if seconds > 0), key=lambda pair: -pair[0])
    worst = late[:_MAX_STRAGGLERS]
    lines = [Line([f"rank {rank}", duration(seconds)], [rank], share=seconds / worst[0][0]) for seconds, rank in worst]
    return PanelTable(["rank", "others waited for it"], lines, footer=left_out(len(late), len(worst), "rank"))


def compile_table(timeline: Timeline) -> PanelTable:
    """What was compiled, or only traced again. Those with a reason come first."""
    shared: dict[tuple[Hashable, int], list[tuple[Fold, Call, float]]] = defaultdict(list)
    for row in timeline.rows:
        events = row.seen.events
        spans = row.spans[np.isin(events["kind"][row.spans["event"]], (Kind.TRACE, Kind.COMPILE))]
        own: dict[tuple[Hashable, ...], list[tuple[Call, int]]] = defaultdict(list)
        for start, end, _, event in spans.tolist():
            call = timeline.cell.call(row.seen.rank, events[event])
            if call.kind == Kind.COMPILE or call.operation.reason:
                own[call.kind, call.operation.name, call.operation.reason, call.frame].append((call, end - start))
        for (kind, *what), calls in own.items():
            if kind == Kind.COMPILE or (Kind.COMPILE, *what) not in own:
                seconds = sum(time for _, time in calls) / 1e9
                shared[(kind, *what), len(calls)].append((row.fold, calls[0][0], seconds))
    lines = []
    for (_, times), entries in shared.items():
        call, seconds = entries[0][1], max(seconds for *_, seconds in entries)
        ranks = tuple(sorted(rank for fold, *_ in entries for rank in fold.ranks[: 1 if fold.mixed else None]))
        name = (title(call) if call.kind == Kind.TRACE else call.operation.name) + (f" x {times}" if times > 1 else "")
        cells = [short_label(ranks), name, str(call.frame or ""), duration(seconds), call.operation.reason]
        keys = sorted({call_key(call) for _, call, _ in entries})
        lines.append((not call.operation.reason, -seconds, Line(cells, ranks, call.frame, keys)))
    shown = [line for *_, line in sorted(lines, key=lambda entry: entry[:2])[:_MAX_COMPILES]]
    header = ["ranks", "function", "line", "time", "why again"]
    return PanelTable(header, shown, footer=left_out(len(lines), _MAX_COMPILES, "compile"))


def source_tables(
    cell: Cell, site: Frame | None, notes: Mapping[Frame, str], others: Iterable[Frame]
) -> list[PanelTable]:
    """The files that the other panels point into, that of `site` first. Of a long file, only those places."""
    files: dict[str, dict[int, Frame]] = defaultdict(dict)
    for frame in itertools.chain([site] if site else [], notes, others):
        if frame.user:
            files[frame.file].setdefault(frame.line, frame)
    beside = {(frame.file, frame.line): note for frame, note in notes.items()}
    tables = []
    for file, frames in itertools.islice(files.items(), _MAX_FILES):
        lines = []
        for number, code in _excerpt(cell.tables.sources.get(file, ""), frames):
            marked = site and (site.file, site.line) == (file, number)
            look = "divergence" if marked else "differs" if (file, number) in beside else ""
            cells = [str(number), code, beside.get((file, number), "")]
            lines.append(Line(cells, frame=frames.get(number), look=look) if number else Line(["⋮", "", ""]))
        tables.append(PanelTable([], lines, file))
    return tables


def _excerpt(source: str, frames: Mapping[int, Frame]) -> Iterator[tuple[int, str]]:
    """Numbered lines, with 0 for a gap."""
    known = {line: frame.code for line, frame in frames.items()}
    known.update(enumerate(source.rstrip("\n").split("\n") if source else (), 1))
    if len(known) > _MAX_LINES:
        near = dict.fromkeys(n for line in frames for n in range(line - 5, line + 6) if n in known)
        known = {number: known[number] for number in itertools.islice(near, _MAX_LINES)}
    numbers = list(itertools.dropwhile(lambda number: not (known[number] or number in frames), sorted(known)))
    for previous, number in zip([None, *numbers], numbers):
        if previous is not None and number > previous + 1:
            yield 0, ""
        yield number, known[number].rstrip()
