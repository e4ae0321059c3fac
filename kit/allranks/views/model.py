"""All panels of the dashboard as one JSON value, whose size does not grow with the ranks or the records."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from allranks.diagnosis.findings import Finding, Verdict
from allranks.diagnosis.waiting.stragglers import waited_for
from allranks.trace.cell import Cell
from allranks.views.folds import MAX_FOLDS, fold, live_folds, stragglers
from allranks.views.html import clipped, verdict_html
from allranks.views.panels.collectives import collectives_panels
from allranks.views.panels.communication import communication_panel
from allranks.views.panels.compiles import compiles_panel
from allranks.views.panels.parts import Panel
from allranks.views.panels.source import source_panel
from allranks.views.panels.stacks import stacks_panel
from allranks.views.panels.stragglers import stragglers_panel
from allranks.views.panels.waiting import waiting_panel
from allranks.views.schema import ModelJson
from allranks.views.spans import is_timed
from allranks.views.text import long_wait, so_far
from allranks.views.timeline import Timeline

_MAX_APART = MAX_FOLDS // 2


class Model:
    """What the dashboard and its picture show of one cell. It highlights the first finding."""

    def __init__(self, cell: Cell, verdict: Verdict, *, live: bool = False, apart: Sequence[int] = ()) -> None:
        """`live` says that the cell still runs. The ranks in `apart` keep the rows of their own that they had then."""
        self.cell = cell
        self.live = live
        self.verdict = verdict
        self.finding: Finding | None = None
        if verdict.findings:
            self.finding = verdict.findings[0]
        self.waited_for: Mapping[int, float] = {}
        if is_timed(cell):
            self.waited_for = waited_for(cell, verdict.evidence.alignments)
        apart = [*apart, *stragglers(cell, self.waited_for)]
        if live and (wait := long_wait(verdict)):
            apart += wait.culprits
        apart = list(dict.fromkeys(apart))[:_MAX_APART]
        if live and not self.finding:
            self.folds = live_folds(cell, apart)
        else:
            self.folds = fold(cell, self.finding, apart)
        self.timeline = Timeline(cell, self.finding, self.folds)

    def ranks_with_own_rows(self) -> tuple[int, ...]:
        return tuple(each.shown for each in self.folds if len(each.ranks) == 1)

    def json(self) -> ModelJson:
        return {
            "name": clipped(self.cell.name, 80),
            "verdict": verdict_html(self.cell, self.headline()),
            "timeline": self.timeline.json(),
            "panels": [panel.json(self.timeline) for panel in self._panels()],
        }

    def _panels(self) -> list[Panel]:
        """Build the panels, in the order in which they stand."""
        cell, verdict, finding, timeline = self.cell, self.verdict, self.finding, self.timeline
        collectives, shapes = collectives_panels(verdict.evidence.alignments, finding, timeline, live=self.live)
        above = [collectives]
        below = [
            stacks_panel(cell, finding, live=self.live),
            communication_panel(cell),
            shapes,
            waiting_panel(verdict),
            stragglers_panel(self.waited_for),
            compiles_panel(timeline),
        ]
        return [*above, source_panel(timeline, finding, [*above, *below]), *below]

    def headline(self) -> Verdict:
        """Return the verdict without the stacks that have a panel. A wait that may yet end is only a note."""
        if not self.finding:
            return dataclasses.replace(self.verdict, notes=(*so_far(self.verdict), *self.verdict.notes))
        first = dataclasses.replace(self.finding, stacks=())
        return dataclasses.replace(self.verdict, findings=(first, *self.verdict.findings[1:]))
