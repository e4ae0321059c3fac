"""The rows of the timeline: one for each fold of ranks, and under it those of its devices."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.findings import Finding
from allranks.trace.cell import NO_EVENTS, Call, Cell, RankCell
from allranks.trace.records import Kind
from allranks.views.folds import Fold, short_label
from allranks.views.lateness import LostTime, late_ranks, lost_time
from allranks.views.spans import Spans, origins, spans_of

_MAX_DEVICE_ROWS = 24
_MAX_SITES = 150  # for each row


@dataclass
class Row:
    """The spans of the rank that is drawn for a fold, or those of some of that rank's devices."""

    label: str
    fold: Fold
    cell: Cell
    seen: RankCell
    origin: int  # time zero of the spans, on the rank's clock
    spans: Spans
    culprit: bool
    lost: LostTime | None = None

    @property
    def end_of_spans(self) -> int:
        return int(self.spans["end"].max(initial=0))

    def within(self, start: float, end: float) -> Spans:
        """Return the spans that reach into a window, which is given in seconds, and then those of its lost time."""
        parts = [self.spans]
        if self.lost:
            parts.append(self.lost.spans)
        return np.concatenate([spans[(spans["end"] >= start * 1e9) & (spans["start"] <= end * 1e9)] for spans in parts])

    @functools.cached_property
    def last_calls(self) -> list[Call]:
        """The last call from each site, the latest first."""
        newest_first = self.spans["event"][::-1]
        _, firsts = np.unique(self.seen.events["site"][newest_first], return_index=True)
        events = newest_first[np.sort(firsts)[:_MAX_SITES]]
        return self.cell.calls(self.seen.rank, self.seen.events[events])


def rows_of(cell: Cell, evidence: Evidence, folds: list[Fold], finding: Finding | None) -> list[Row]:
    """Make a row for each fold, followed by rows for its devices if --deep recorded any."""
    missing_devices: set[int] = set()
    if finding:
        missing_devices.update(finding.missing_devices)
    origin_of = origins(cell)
    late = late_ranks(evidence)
    rows = []
    for fold in folds:
        seen = cell.ranks.get(fold.shown) or RankCell(fold.shown, NO_EVENTS, now=0)
        origin = origin_of.get(fold.shown, 0)
        spans = spans_of(seen, origin)
        on_device = seen.events["kind"][spans["event"]] == Kind.MARK
        rows.append(Row(short_label(fold.ranks), fold, cell, seen, origin, spans[~on_device], fold.culprit))
        if fold.shown in late and not fold.mixed:
            rows[-1].lost = lost_time(evidence, late[fold.shown], fold.shown, origin)

        device_spans = spans[on_device]
        device_of_span = seen.events["device"][device_spans["event"]]
        for devices in _devices_per_row(device_of_span, max_rows=max(2, _MAX_DEVICE_ROWS // len(folds))):
            label = short_label(devices).replace("rank", "device")
            missing = not missing_devices.isdisjoint(devices)
            rows.append(Row(label, fold, cell, seen, origin, device_spans[np.isin(device_of_span, devices)], missing))
    return rows


def _devices_per_row(device_of_span: np.ndarray, max_rows: int) -> list[tuple[int, ...]]:
    """Deal the devices out to rows. They share rows only if there are too many for one row each."""
    devices = np.unique(device_of_span)
    if not len(devices):
        return []
    return [tuple(part.tolist()) for part in np.array_split(devices, min(len(devices), max_rows))]
