"""What the timeline shows: rows of spans, the marks of the divergence, and any window at a bounded size."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from allranks.diagnosis.findings import Finding
from allranks.trace.cell import NO_EVENTS, Call, Cell, RankCell
from allranks.trace.records import Kind
from allranks.views.folds import Fold, short_label
from allranks.views.html import clipped
from allranks.views.spans import STYLES, Spans, call_key, is_timed, origins, spans_of, status, title

Json = dict[str, Any]

BUDGET = 1_200  # spans in a window that are drawn one by one
_CONTEXT = 16  # spans before the divergence in the opening window
_DEVICE_ROWS = 24
_IDENTITY = ["kind", "state", "operation", "site", "signature", "group", "peer", "tag", "count", "code"]


@dataclass
class Row:
    label: str
    fold: Fold
    seen: RankCell
    origin: int
    spans: Spans
    culprit: bool

    def within(self, start: float, end: float) -> Spans:
        return self.spans[(self.spans["end"] >= start * 1e9) & (self.spans["start"] <= end * 1e9)]


@dataclass(frozen=True)
class Highlight:
    """Where a row stands at the divergence: in a call, or in the stretch after its last one."""

    row: int
    start: float
    end: float
    text: str
    culprit: bool
    call: Call | None


class Timeline:
    """Its times are seconds since the cell began."""

    def __init__(self, cell: Cell, finding: Finding | None, folds: list[Fold]) -> None:
        self.cell = cell
        self.rows = list(_rows(cell, folds, finding.missing_devices if finding else ()))
        ends = [max(row.seen.now - row.origin, int(row.spans["end"].max(initial=0))) for row in self.rows]
        self.extent = max([*ends, 1_000]) / 1e9
        self.marks = [mark for fold in folds if finding and (mark := self._mark(fold, finding))]

    @functools.cached_property
    def opening(self) -> tuple[float, float]:
        """The divergence with what led to it. A long hang must not squeeze that into a pixel."""
        starts, moments = [], []
        for mark in self.marks:
            row = self.rows[mark.row]
            before = row.spans["start"][row.spans["start"] < mark.start * 1e9]
            if len(row.spans):
                starts.append(before[-_CONTEXT] / 1e9 if len(before) > _CONTEXT else 0.0)
            moments.append(mark.end if not mark.call and (row.seen.returned or row.seen.death) else mark.start)
        start, latest = float(min(starts, default=0.0)), max(moments, default=0.0)
        if latest <= start:
            return 0.0, self.extent
        return start, min(self.extent, latest + (latest - start) / 2)

    def around_divergence(self, count: int) -> tuple[float, float]:
        """The window in which the `count` spans nearest to the divergence start, or else the last ones."""
        starts = np.concatenate([row.spans["start"] for row in self.rows]) / 1e9
        if len(starts) <= count:
            return 0.0, self.extent
        centre = self.marks[0].start if self.marks else self.extent
        reach = float(np.partition(np.abs(starts - centre), count)[count])
        return max(0.0, centre - reach), min(self.extent, centre + reach)

    def layer(self, start: float, end: float, budget: int = BUDGET) -> Json:
        """The spans of a window, as [row, style, start, end, count, call, position].

        Where a row has too many, neighbours closer than `grain` are merged, and `call` is the first of them.
        """
        visible = [row.within(start, end) for row in self.rows]
        share = budget if sum(map(len, visible)) <= budget else budget // len(visible)
        grain = (end - start) / max(share, 100) if any(len(spans) > share for spans in visible) else 0.0
        numbers: dict[tuple[int, ...], int] = {}
        calls: list[Json] = []
        drawn = []
        for index, (row, spans) in enumerate(zip(self.rows, visible)):
            spans, counts = merge(spans, grain * 1e9) if len(spans) > share else (spans, np.ones(len(spans), int))
            events = row.seen.events[spans["event"]]
            for (first, last, style, event), count, identity, position in zip(
                spans.tolist(), counts.tolist(), events[_IDENTITY].tolist(), events["seq"].tolist()
            ):
                if identity not in numbers:
                    numbers[identity] = len(calls)
                    calls.append(describe(self.cell.call(row.seen.rank, row.seen.events[event])))
                drawn.append([index, style, first / 1e9, last / 1e9, count, numbers[identity], position])
        return {"start": start, "end": end, "grain": grain, "spans": drawn, "calls": calls}

    def json(self) -> Json:
        windows = dict.fromkeys([(0.0, self.extent), self.opening])
        return {
            "styles": STYLES,
            "timed": is_timed(self.cell),
            "extent": self.extent,
            "opening": self.opening,
            "rows": [
                {"label": row.label, "rank": row.fold.shown, "culprit": row.culprit, "note": self._note(row)}
                for row in self.rows
            ],
            "marks": [vars(mark) | {"call": mark.call and describe(mark.call)} for mark in self.marks],
            "layers": [self.layer(*window) for window in windows],
        }

    def _mark(self, fold: Fold, finding: Finding) -> Highlight | None:
        rank = fold.shown
        said = next((side.what for side in finding.sides if rank in side.ranks), "")
        own = [(index, row) for index, row in enumerate(self.rows) if row.fold is fold]
        for index, row in own if rank in finding.marks else ():
            spans = row.spans[row.seen.events["start"][row.spans["event"]] == finding.marks[rank]]
            if len(spans):
                spans = spans[spans["event"] == spans["event"].max()]
                call = self.cell.call(rank, row.seen.events[spans["event"][0]])
                start, end = int(spans["start"][0]) / 1e9, int(spans["end"][-1]) / 1e9
                return Highlight(index, start, end, clipped(said or title(call), 60), fold.culprit, call)
        if not (said or fold.culprit):
            return None
        index, row = own[0]
        fate = row.seen.death or row.seen.returned
        end = max(0, fate.time - row.origin) / 1e9 if fate else self.extent
        start = min(end, int(row.spans["end"].max(initial=0)) / 1e9)
        return Highlight(index, start, end, clipped(said or finding.cause, 60), fold.culprit, None)

    def _note(self, row: Row) -> str:
        fold = row.fold
        if fold.shown not in self.cell.ranks:
            return "did not run this cell" if fold.shown in self.cell.idle else "not in the trace"
        notes = [
            f"these ranks differ; only rank {fold.shown} is drawn" if fold.mixed else "",
            f"times of rank {fold.shown}" if len(fold.ranks) > 1 and not fold.mixed else "",
            "earlier records are overwritten" if row.seen.overwritten else "",
        ]
        return "; ".join(filter(None, notes))


def describe(call: Call) -> Json:
    frame = call.frame
    compiling = call.kind in (Kind.TRACE, Kind.COMPILE)
    return {
        "title": clipped(title(call), 120),
        "name": clipped(call.operation.reason if compiling else call.name, 200),
        "status": status(call),
        "key": call_key(call),
        "lane": f"{call.group_id:x}" if call.kind == Kind.COLLECTIVE else "",
        "counts": {Kind.COLLECTIVE: "collective", Kind.MARK: "iteration"}.get(call.kind, ""),  # what a position is
        "file": clipped(frame.file) if frame else "",
        "line": frame.line if frame else 0,
        "where": clipped(f"{frame}  {frame.code.strip()}", 120) if frame else "",
    }


def merge(spans: Spans, grain: float) -> tuple[Spans, np.ndarray]:
    """Join neighbours of one style that the eye could not part. At most one run of a style starts in a grain."""
    grain = max(grain, 1.0)
    runs, counts = [], []
    for style in np.unique(spans["style"]):
        own = spans[spans["style"] == style]
        start, end = own["start"], own["end"]
        long = end - start > 4 * grain
        apart = (start[1:] - np.maximum.accumulate(end)[:-1] > grain) | long[1:] | long[:-1]
        firsts = np.flatnonzero(np.concatenate([[True], apart & (np.diff(start // grain) > 0)]))
        run = own[firsts]
        run["end"] = np.maximum.reduceat(end, firsts)
        runs.append(run)
        counts.append(np.diff(firsts, append=len(own)))
    return np.concatenate(runs), np.concatenate(counts)


def _rows(cell: Cell, folds: list[Fold], missing_devices: tuple[int, ...]) -> Iterator[Row]:
    zero = origins(cell)
    for fold in folds:
        seen = cell.ranks.get(fold.shown) or RankCell(fold.shown, NO_EVENTS, now=0)
        origin = zero.get(fold.shown, 0)
        spans = spans_of(seen, origin)
        on_device = seen.events["kind"][spans["event"]] == Kind.MARK
        yield Row(short_label(fold.ranks), fold, seen, origin, spans[~on_device], fold.culprit)

        spans = spans[on_device]
        devices = seen.events["device"][spans["event"]]
        known = np.unique(devices)
        # Devices share rows only where there are too many for one each.
        for part in np.array_split(known, min(len(known), max(2, _DEVICE_ROWS // len(folds)))) if len(known) else ():
            label = short_label(tuple(part.tolist())).replace("rank", "device")
            missing = bool(np.isin(part, missing_devices).any())
            yield Row(label, fold, seen, origin, spans[np.isin(devices, part)], missing)
