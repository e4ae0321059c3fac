"""What a panel is made of."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from allranks.english import joined
from allranks.trace.cell import Call, Cell
from allranks.trace.entries.base import Frame
from allranks.views.charts import Chart
from allranks.views.html import clipped
from allranks.views.schema import LineJson, PanelJson, TableJson, TargetJson
from allranks.views.spans import call_key
from allranks.views.timeline import Timeline


@dataclass
class PanelLine:
    """A row of a table. Selecting one of its ranks or calls, or its frame, elsewhere also selects the row."""

    cells: Sequence[str]  # if there are fewer than columns, the last spans the rest
    ranks: Sequence[int] = ()
    frame: Frame | None = None
    keys: Sequence[str] = ()  # the `call_key` of each of its calls
    positions: tuple[int, int] | None = None  # of its first and last collective, in the table's group
    look: str = ""  # divergence, differs, late, grows, repeated or muted
    bar: tuple[float, float] | None = None  # the lengths, of 1, of a grey part and a late one; in the untitled column
    call: Call | None = None  # the one that a click selects
    calls: Sequence[Call | None] = ()  # those of the last cells, if a click on each selects its own

    def json(self, timeline: Timeline) -> LineJson:
        line: LineJson = {"cells": [clipped(text, 240) for text in self.cells]}
        ranks = _drawn_ranks(self.ranks, timeline)
        if ranks:
            line["ranks"] = ranks
        if self.keys:
            line["keys"] = list(self.keys)
        if self.positions:
            line["positions"] = self.positions
        if self.look:
            line["look"] = self.look
        if self.bar:
            line["bar"] = self.bar
        if self.frame:
            line["file"] = clipped(self.frame.file)
            line["line"] = self.frame.line
        if self.call:
            line["target"] = _target(self.call, timeline)
        if self.calls:
            line["targets"] = [_target(call, timeline) for call in self.calls]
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

    def mention_unread_records(self, cell: Cell) -> None:
        """Say so if its counts are too low, since the trace is too large to read whole."""
        if cell.read_whole:
            self.add_to_footer("counting only the records that were read")

    def json(self, timeline: Timeline) -> TableJson:
        columns: list[list[int]] = [[] for _ in range(len(self.header) - len(self.columns))]
        for ranks in self.columns:
            columns.append(_drawn_ranks(ranks, timeline))
        return {
            "header": list(self.header),
            "lines": [line.json(timeline) for line in self.lines],
            "caption": clipped(self.caption, 1_000),
            "footer": self.footer,
            "lane": self.lane,
            "columns": columns,
        }


@dataclass
class Panel:
    """A titled box. With nothing in it, it is shown only while the cell runs, so that the layout stands still."""

    name: str  # the style sheet knows it as the class `ar-NAME`
    title: str
    tables: Sequence[PanelTable] = ()
    charts: Sequence[Chart] = ()  # side by side, above the tables
    remarks: Sequence[str] = ()  # sentences below them

    def frames(self) -> Iterator[Frame]:
        """Yield the lines of code to which its rows and charts point."""
        for chart in self.charts:
            yield from [series.frame for series in chart.series if series.frame]
        for table in self.tables:
            for line in table.lines:
                if line.frame:
                    yield line.frame

    def json(self, timeline: Timeline) -> PanelJson:
        return {
            "name": self.name,
            "title": self.title,
            "charts": [chart.json(timeline.drawn_ranks) for chart in self.charts],
            "tables": [table.json(timeline) for table in self.tables if table.lines],
            "remarks": [clipped(remark, 1_000) for remark in self.remarks],
        }


def _target(call: Call | None, timeline: Timeline) -> TargetJson:
    if call is None:
        return {}
    target: TargetJson = {"key": call_key(call), "position": call.seq}
    if call.frame:
        target["file"], target["line"] = clipped(call.frame.file), call.frame.line
    if box := timeline.box(call):
        target["box"] = box
    return target


def _drawn_ranks(ranks: Iterable[int], timeline: Timeline) -> list[int]:
    """Replace each rank by the one that the timeline draws in its place."""
    drawn = timeline.drawn_ranks
    return sorted({drawn[rank] for rank in ranks if rank in drawn})
