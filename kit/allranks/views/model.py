"""All panels of the dashboard as one JSON value, whose size does not grow with the ranks or the records."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from allranks.diagnosis.findings import Finding, Verdict
from allranks.diagnosis.pairing.alignment import Alignment
from allranks.diagnosis.state.stacks import merge_stacks
from allranks.diagnosis.waiting.stragglers import waited_for
from allranks.trace.cell import Cell, RankCell
from allranks.trace.entries.base import Frame
from allranks.trace.records import Kind
from allranks.views import panels
from allranks.views.aligned import Grid
from allranks.views.folds import fold, short_label
from allranks.views.html import clipped, verdict_html
from allranks.views.schema import ModelJson
from allranks.views.spans import is_timed
from allranks.views.text import left_out, so_far
from allranks.views.timeline import Timeline

_MAX_GROUPS = 4
_FRESH_SECONDS = 2.0  # a running cell's stacks are taken anew about once a second


class Model:
    """What the dashboard and its picture show of one cell. It highlights the first finding."""

    def __init__(self, cell: Cell, verdict: Verdict, *, live: bool = False) -> None:
        self.cell = cell
        self.live = live  # the cell still runs
        self.verdict = verdict
        self.finding: Finding | None = None
        if verdict.findings:
            self.finding = verdict.findings[0]
        self.alignments = verdict.evidence.alignments
        self.waited_for: Mapping[int, float] = {}
        if is_timed(cell):
            self.waited_for = waited_for(cell, self.alignments)
        self.folds = fold(cell, self.finding, self.waited_for)
        self.timeline = Timeline(cell, self.finding, self.folds)

    def json(self) -> ModelJson:
        shown: dict[int, int] = {}
        for each in self.folds:
            shown.update(dict.fromkeys(each.ranks, each.shown))
        filled = {}
        for name, tables in self._panels().items():
            filled[name] = [table.json(shown) for table in tables if table.lines]
        return {
            "name": clipped(self.cell.name, 80),
            "verdict": verdict_html(self.cell, self.headline()),
            "timeline": self.timeline.json(),
            "panels": filled,
        }

    def _panels(self) -> dict[str, list[panels.PanelTable]]:
        """Build the tables of each panel. The names are those of `TITLES` in `static/dashboard.js`."""
        grids = self._grids()
        tables = {
            "collectives": [grid.in_order() for grid in grids],
            "source": [],  # filled below, since it shows the lines to which the others point
            "shapes": [grid.by_shape() for grid in grids],
            "stacks": self._stack_tables(),
            "communication": [panels.communication_table(self.cell)],
            "waiting": [panels.waiting_table(self.verdict)],
            "stragglers": [panels.straggler_table(self.waited_for)],
            "compiles": [panels.compile_table(self.timeline)],
        }
        tables["source"] = self._source_tables(itertools.chain.from_iterable(tables.values()))
        if len(grids) < len(self.alignments):
            tables["collectives"][-1].add_to_footer(left_out(len(self.alignments), len(grids), "group"))
        if self.cell.read_whole:
            for table in (*tables["shapes"], *tables["stragglers"], *tables["compiles"]):
                table.add_to_footer("counting only the records that were read")
        return tables

    def headline(self) -> Verdict:
        """Return the verdict without the stacks that have a panel. A wait that may yet end is only a note."""
        if not self.finding:
            return dataclasses.replace(self.verdict, notes=(*so_far(self.verdict), *self.verdict.notes))
        first = dataclasses.replace(self.finding, stacks=())
        return dataclasses.replace(self.verdict, findings=(first, *self.verdict.findings[1:]))

    def _stack_tables(self) -> list[panels.PanelTable]:
        cell = self.cell
        if self.live:
            fresh = {rank: _with_fresh_stack(seen) for rank, seen in cell.ranks.items()}
            cell = dataclasses.replace(cell, ranks=fresh)
        elif self.finding and self.finding.stacks:
            return panels.stack_tables(cell, self.finding.stacks, live=False)
        return panels.stack_tables(cell, merge_stacks(cell), live=self.live)

    def _grids(self) -> list[Grid]:
        """Make a grid for each group in which ranks diverge, and then for the busiest ones."""
        culprits: frozenset[int] = frozenset()
        divergences = {}  # the position, by group
        if self.finding:
            culprits = frozenset(self.finding.culprits)
            if self.finding.position:
                divergences[self.finding.group] = self.finding.position
        for mark in self.timeline.marks:
            if mark.call and mark.call.kind == Kind.COLLECTIVE:
                divergences.setdefault(mark.call.group_id, mark.call.seq)

        def interest(alignment: Alignment) -> tuple[bool, int]:
            calls = sum(len(track.rows) for track in alignment.tracks.values())
            return alignment.group in divergences, calls

        chosen = sorted(self.alignments.values(), key=interest, reverse=True)[:_MAX_GROUPS]
        return [Grid(alignment, culprits, divergences.get(alignment.group)) for alignment in chosen]

    def _source_tables(self, others: Iterable[panels.PanelTable]) -> list[panels.PanelTable]:
        """Show the source around each line that the timeline or the `others` point to."""
        frames = []
        for table in others:
            frames += [line.frame for line in table.lines if line.frame]
        frames += self._sites()
        if self.finding is None:
            return panels.source_tables(self.cell, None, {}, frames)
        return panels.source_tables(self.cell, self.finding.site, _who_stands_where(self.finding), frames)

    def _sites(self) -> Iterator[Frame]:
        """Yield the lines from which the timeline's calls were made."""
        for row in self.timeline.rows:
            for site_id in np.unique(row.seen.events["site"]).tolist():
                site = self.cell.tables.sites.get(site_id)
                if site and site.frames:
                    yield site.frames[0]


def _who_stands_where(finding: Finding) -> dict[Frame, str]:
    """Label each line of a finding with the ranks that stand on it."""
    ranks: dict[Frame, list[int]] = defaultdict(list)
    for side in finding.sides:
        if side.frame:
            ranks[side.frame].extend(side.ranks)
    return {frame: f"◀ {short_label(tuple(sorted(there)))}" for frame, there in ranks.items()}


def _with_fresh_stack(seen: RankCell) -> RankCell:
    """Give a rank the stack that it has just left. In a busy loop it leaves each one before that arrives."""
    passed = seen.passed_stack
    if passed and seen.now - passed.time <= _FRESH_SECONDS * 1e9:
        return dataclasses.replace(seen, stack=passed)
    return seen
