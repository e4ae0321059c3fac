"""All panels of the dashboard as one JSON value, whose size does not grow with the ranks or the records."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from allranks.diagnosis.findings import Finding, Verdict
from allranks.english import joined
from allranks.trace.cell import Cell
from allranks.views.folds import MAX_FOLDS, fold, live_folds
from allranks.views.html import clipped, verdict_html
from allranks.views.lateness import late_ranks
from allranks.views.panels.collectives import collectives_panels
from allranks.views.panels.communication import communication_panel
from allranks.views.panels.compiles import compiles_panel
from allranks.views.panels.delays import delays_panel
from allranks.views.panels.differences import differences_panel, within_panel
from allranks.views.panels.history import history_panel
from allranks.views.panels.parts import Panel
from allranks.views.panels.source import source_panel
from allranks.views.panels.stacks import stacks_panel
from allranks.views.panels.waiting import waiting_panel
from allranks.views.schema import ModelJson
from allranks.views.text import long_wait, so_far
from allranks.views.timeline import Timeline

_MAX_APART = MAX_FOLDS // 2
_FEW_LATE = 4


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
        self.late = late_ranks(verdict.evidence)
        apart = self._ranks_apart(apart)
        if live and not self.finding:
            self.folds = live_folds(cell, apart)
        else:
            self.folds = fold(cell, self.finding, self.late, apart)
        self.timeline = Timeline(cell, verdict.evidence, self.finding, self.folds)

    def _ranks_apart(self, earlier: Sequence[int]) -> list[int]:
        """Choose the ranks that get a row each, whatever their calls."""
        ranks = list(earlier)
        for rank, holdup in self.late.items():
            is_first = rank == next(iter(holdup.ranks))
            # Many ranks that are late together share a row. While the cell runs, one of them stands for all.
            if len(holdup.ranks) <= _FEW_LATE or (self.live and is_first):
                ranks.append(rank)
        if self.live and (wait := long_wait(self.verdict)):
            ranks += wait.culprits
        return list(dict.fromkeys(ranks))[:_MAX_APART]

    @functools.cached_property
    def delays(self) -> Panel:
        return delays_panel(self.verdict.evidence)

    @functools.cached_property
    def history(self) -> Panel:
        return history_panel(self.verdict.evidence, self.timeline)

    @functools.cached_property
    def differences(self) -> Panel:
        return differences_panel(self.verdict.evidence.comparison)

    @functools.cached_property
    def within(self) -> Panel:
        return within_panel(self.verdict.evidence.comparison)

    @property
    def name(self) -> str:
        """That of the cell, or of both cells that are compared."""
        if self.cell.pair is None:
            return self.cell.name
        return joined(" and ", dict.fromkeys([self.cell.pair.first.name, self.cell.name]))

    def ranks_with_own_rows(self) -> tuple[int, ...]:
        return tuple(each.shown for each in self.folds if len(each.ranks) == 1)

    def json(self) -> ModelJson:
        return {
            "name": clipped(self.name, 80),
            "verdict": verdict_html(self.cell, self.headline()),
            "timeline": None if self.cell.pair else self.timeline.json(),
            "panels": [panel.json(self.timeline) for panel in self._panels()],
        }

    def _panels(self) -> list[Panel]:
        """Build the panels, in the order in which they stand."""
        cell, verdict, finding, timeline = self.cell, self.verdict, self.finding, self.timeline
        if cell.pair:  # the other panels would be about one of the runs, which has a dashboard of its own
            compared = [self.differences, self.within]
            return [*compared, source_panel(timeline, finding, (), compared)]
        collectives, shapes = collectives_panels(verdict.evidence.alignments, finding, timeline, live=self.live)
        above = [collectives]
        below = [
            stacks_panel(cell, finding, live=self.live),
            communication_panel(cell),
            shapes,
            waiting_panel(verdict),
            compiles_panel(timeline),
        ]
        pace = [self.delays, self.history]
        if finding and not verdict.evidence.leaks:  # a leak may be why a rank died
            below += pace
        else:
            above = [*pace, *above]
        return [*above, source_panel(timeline, finding, verdict.evidence.leaks, [*above, *below]), *below]

    def headline(self) -> Verdict:
        """Return the verdict without the stacks that have a panel. A wait that may yet end is only a note."""
        if not self.finding:
            return dataclasses.replace(self.verdict, notes=(*so_far(self.verdict), *self.verdict.notes))
        first = dataclasses.replace(self.finding, stacks=())
        return dataclasses.replace(self.verdict, findings=(first, *self.verdict.findings[1:]))
