"""All panels of the dashboard as one JSON value, whose size does not grow with the ranks or the records."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from allranks.diagnosis.findings import Verdict
from allranks.diagnosis.state.stacks import merge_stacks
from allranks.diagnosis.waiting.stragglers import waited_for
from allranks.trace.cell import Cell, RankCell
from allranks.trace.entries import Frame
from allranks.trace.records import Kind
from allranks.views import panels
from allranks.views.aligned import Grid
from allranks.views.folds import fold, short_label
from allranks.views.html import clipped, verdict_html
from allranks.views.schema import ModelJson
from allranks.views.spans import is_timed
from allranks.views.text import so_far
from allranks.views.timeline import Timeline

_MAX_GROUPS = 4
_FRESH_SECONDS = 2.0  # a running cell's stacks are taken anew about once a second


class Model:
    def __init__(self, cell: Cell, verdict: Verdict, *, live: bool = False) -> None:
        self.cell = cell
        self.live = live  # the cell still runs
        self.verdict = verdict
        self.finding = verdict.findings[0] if verdict.findings else None
        self.alignments = verdict.evidence.alignments
        self.waited_for = waited_for(cell, self.alignments) if is_timed(cell) else {}
        self.folds = fold(cell, self.finding, self.waited_for)
        self.timeline = Timeline(cell, self.finding, self.folds)

    def json(self) -> ModelJson:
        grids = self._grids()
        site = self.finding.site if self.finding else None
        tables = {
            "collectives": [grid.in_order() for grid in grids],
            "source": [],
            "shapes": [grid.by_shape() for grid in grids],
            "stacks": self._stack_tables(),
            "communication": [panels.communication_table(self.cell)],
            "waiting": [panels.waiting_table(self.verdict)],
            "stragglers": [panels.straggler_table(self.waited_for)],
            "compiles": [panels.compile_table(self.timeline)],
        }
        frames = [line.frame for panel in tables.values() for table in panel for line in table.lines if line.frame]
        tables["source"] = panels.source_tables(self.cell, site, self._sides(), [*frames, *self._sites()])
        if len(grids) < len(self.alignments):
            last = tables["collectives"][-1]
            last.footer = ", ".join(
                filter(None, [last.footer, panels.left_out(len(self.alignments), len(grids), "group")])
            )
        if self.cell.read_whole:
            for table in (*tables["shapes"], *tables["stragglers"], *tables["compiles"]):
                table.footer = ", ".join(filter(None, [table.footer, "counting only the records that were read"]))
        shown = {rank: fold.shown for fold in self.folds for rank in fold.ranks}
        return {
            "name": clipped(self.cell.name, 80),
            "verdict": verdict_html(self.cell, self.headline()),
            "timeline": self.timeline.json(),
            "panels": {name: [table.json(shown) for table in panel if table.lines] for name, panel in tables.items()},
        }

    def headline(self) -> Verdict:
        """The verdict without the stacks that have a panel. A wait that may yet end is only a note."""
        if not self.finding:
            return dataclasses.replace(self.verdict, notes=(*so_far(self.verdict), *self.verdict.notes))
        first = dataclasses.replace(self.finding, stacks=())
        return dataclasses.replace(self.verdict, findings=(first, *self.verdict.findings[1:]))

    def _stack_tables(self) -> list[panels.PanelTable]:
        cell = self.cell
        if self.live:
            cell = dataclasses.replace(cell, ranks={rank: _with_fresh_stack(seen) for rank, seen in cell.ranks.items()})
        of_finding = self.finding.stacks if self.finding and not self.live else ()
        return panels.stack_tables(cell, of_finding or merge_stacks(cell), live=self.live)

    def _grids(self) -> list[Grid]:
        """The groups in which ranks part, then the busiest."""
        parted = {self.finding.group: self.finding.position} if self.finding and self.finding.position else {}
        for mark in self.timeline.marks:
            if mark.call and mark.call.kind == Kind.COLLECTIVE:
                parted.setdefault(mark.call.group_id, mark.call.seq)
        alignments = sorted(
            self.alignments.values(),
            key=lambda alignment: (
                alignment.group not in parted,
                -sum(len(track.rows) for track in alignment.tracks.values()),
            ),
        )
        return [Grid(alignment, self.finding, parted.get(alignment.group)) for alignment in alignments[:_MAX_GROUPS]]

    def _sides(self) -> dict[Frame, str]:
        """Which ranks stand on which line."""
        ranks: dict[Frame, list[int]] = defaultdict(list)
        for side in self.finding.sides if self.finding else ():
            if side.frame:
                ranks[side.frame].extend(side.ranks)
        return {frame: f"◀ {short_label(tuple(sorted(there)))}" for frame, there in ranks.items()}

    def _sites(self) -> Iterator[Frame]:
        """The lines from which the timeline's calls were made."""
        for row in self.timeline.rows:
            for site in map(self.cell.tables.sites.get, np.unique(row.seen.events["site"]).tolist()):
                yield from site.frames[:1] if site else ()


def _with_fresh_stack(seen: RankCell) -> RankCell:
    """A rank in a busy loop has moved on from any stack by the time it arrives, and would never show one."""
    passed = seen.passed_stack
    if passed and seen.now - passed.time <= _FRESH_SECONDS * 1e9:
        return dataclasses.replace(seen, stack=passed)
    return seen
