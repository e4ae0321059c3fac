"""What the timeline shows: rows of spans, and a highlight where each row stands at the divergence.

`static/timeline.js` and `picture` draw it. Dense spans are merged, so that any window of any cell is small to send.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.findings import Finding
from allranks.trace.cell import Call, Cell
from allranks.trace.entries.base import Frame
from allranks.trace.records import Kind, State
from allranks.views.folds import Fold
from allranks.views.html import clipped
from allranks.views.lateness import LostTime
from allranks.views.rows import Row, rows_of
from allranks.views.schema import BoxJson, CallJson, HighlightJson, LayerJson, RowJson, SpanJson, TimelineJson
from allranks.views.spans import LOST, STYLES, Spans, call_key, is_timed, status, title

_MAX_UNMERGED_SPANS = 1_200  # per window
_SPANS_BEFORE_DIVERGENCE = 16  # in the opening window
_MIN_EXTENT = 1_000  # nanoseconds

# Records that agree on these fields share one description.
_CALL_FIELDS = ["kind", "state", "operation", "site", "signature", "group", "peer", "tag", "count", "code"]
_POSITION_NOUNS = {Kind.COLLECTIVE: "collective", Kind.MARK: "iteration"}


@dataclass(frozen=True)
class Highlight:
    """Where a row stands at the divergence: in a call, or else in the time after its last one."""

    row: int
    start: float
    end: float
    text: str
    culprit: bool
    call: Call | None

    def json(self) -> HighlightJson:
        call = None
        if self.call:
            call = _call_json(self.call)
        return {
            "row": self.row,
            "start": self.start,
            "end": self.end,
            "text": self.text,
            "culprit": self.culprit,
            "call": call,
        }


class Timeline:
    """A cell's rows and highlights. Its own times are seconds since the cell began; those of spans are nanoseconds."""

    def __init__(self, cell: Cell, evidence: Evidence, finding: Finding | None, folds: list[Fold]) -> None:
        self.cell = cell
        self.rows = rows_of(cell, evidence, folds, finding)
        self.drawn_ranks: dict[int, int] = {}  # for each rank, the one that is drawn in its place
        for fold in folds:
            self.drawn_ranks.update(dict.fromkeys(fold.ranks, fold.shown))
        nanoseconds = _MIN_EXTENT
        for row in self.rows:
            nanoseconds = max(nanoseconds, row.seen.now - row.origin, row.end_of_spans)
        self.extent = nanoseconds / 1e9
        self.marks: list[Highlight] = []
        if finding:
            for fold in folds:
                if highlight := self._highlight(fold, finding):
                    self.marks.append(highlight)

    @functools.cached_property
    def opening(self) -> tuple[float, float]:
        """The window to show first: the divergence and the calls before it, however long the hang after it."""
        starts, divergences = [], []
        for highlight in self.marks:
            row = self.rows[highlight.row]
            if len(row.spans):
                starts.append(_start_of_context(row, highlight.start))
            has_ended = row.seen.returned or row.seen.death
            if has_ended and not highlight.call:
                divergences.append(highlight.end)
            else:
                divergences.append(highlight.start)
        start = min(starts, default=0.0)
        latest = max(divergences, default=0.0)
        if latest <= start:
            return 0.0, self.extent
        return start, min(self.extent, latest + (latest - start) / 2)

    def around_divergence(self, count: int) -> tuple[float, float]:
        """Return the window in which the `count` spans nearest to the divergence start, or else the last ones."""
        starts = np.concatenate([row.spans["start"] for row in self.rows]) / 1e9
        if len(starts) <= count:
            return 0.0, self.extent
        centre = self.extent
        if self.marks:
            centre = self.marks[0].start
        radius = float(np.partition(np.abs(starts - centre), count)[count])
        return max(0.0, centre - radius), min(self.extent, centre + radius)

    def layer(self, start: float, end: float, budget: int = _MAX_UNMERGED_SPANS) -> LayerJson:
        """Return the spans of a window. If it has more than `budget`, neighbours in the crowded rows are merged."""
        visible = [row.within(start, end) for row in self.rows]
        row_budget, grain = budget, 0.0
        if sum(len(spans) for spans in visible) > budget:
            row_budget = budget // len(visible)
            grain = (end - start) / max(row_budget, 100)

        layer: LayerJson = {"start": start, "end": end, "grain": grain, "spans": [], "calls": []}
        call_indices: dict[tuple[int, ...], int] = {}
        for row_index, (row, spans) in enumerate(zip(self.rows, visible)):
            counts = np.ones(len(spans), int)
            if len(spans) > row_budget:
                spans, counts = _merge(spans, grain * 1e9)
            events = row.seen.events[spans["event"]]
            columns = spans.tolist(), counts.tolist(), events[_CALL_FIELDS].tolist(), events["seq"].tolist()
            if row.lost:
                call_indices[(row_index,)] = len(layer["calls"])
                layer["calls"].append(_lost_json(row.lost))
            for (span_start, span_end, style, event), count, fields, position in zip(*columns):
                if style == LOST:
                    fields = (row_index,)
                elif fields not in call_indices:
                    call_indices[fields] = len(layer["calls"])
                    layer["calls"].append(_call_json(self.cell.call(row.seen.rank, row.seen.events[event])))
                layer["spans"].append(
                    SpanJson(row_index, style, span_start / 1e9, span_end / 1e9, count, call_indices[fields], position)
                )
        return layer

    def json(self) -> TimelineJson:
        layers = [self.layer(0.0, self.extent)]
        if self.opening != (0.0, self.extent):
            layers.append(self.layer(*self.opening))
        return {
            "styles": STYLES,
            "timed": is_timed(self.cell),
            "extent": self.extent,
            "opening": self.opening,
            "rows": [self._row_json(row) for row in self.rows],
            "marks": [highlight.json() for highlight in self.marks],
            "layers": layers,
            "lines": self._boxes_by_line(),
        }

    def box(self, call: Call) -> BoxJson | None:
        """Find a call, together with its wait at the guard. Only the ranks that are drawn have theirs here."""
        for index, row in enumerate(self.rows):
            if row.seen.rank == call.rank:
                return _box(index, row, call)
        return None

    def _boxes_by_line(self) -> dict[str, dict[int, list[BoxJson]]]:
        """Find each row's last call from each line, by file and line. A culprit's comes first."""
        files: dict[str, dict[int, list[BoxJson]]] = {}
        for index, row in sorted(enumerate(self.rows), key=lambda pair: not pair[1].culprit):
            for call in row.last_calls:
                inside = [collective.frame for collective in call.operation.collectives]
                for frame in filter(None, [call.frame, *inside]):
                    boxes = files.setdefault(clipped(frame.file), {}).setdefault(frame.line, [])
                    if not boxes or boxes[-1].row != index:
                        boxes.append(_box(index, row, call))
        return files

    def _highlight(self, fold: Fold, finding: Finding) -> Highlight | None:
        """Find where the fold stands at the divergence, if the finding involves it."""
        rank = fold.shown
        side_text = _what_it_did(rank, finding)
        row_indices = [index for index, row in enumerate(self.rows) if row.fold is fold]
        if rank in finding.marks:
            for index in row_indices:
                highlight = self._highlight_call(index, finding.marks[rank], side_text)
                if highlight:
                    return highlight
        if side_text or fold.culprit:
            return self._highlight_after_calls(row_indices[0], side_text or finding.cause)
        return None

    def _highlight_call(self, index: int, start_time: int, text: str) -> Highlight | None:
        """Highlight the row's last record that started at this time, together with its wait at the guard."""
        row = self.rows[index]
        spans = row.spans[row.seen.events["start"][row.spans["event"]] == start_time]
        if not len(spans):
            return None
        event = spans["event"].max()
        spans = spans[spans["event"] == event]
        call = self.cell.call(row.seen.rank, row.seen.events[event])
        start = int(spans["start"][0]) / 1e9
        end = int(spans["end"][-1]) / 1e9
        return Highlight(index, start, end, clipped(text or title(call), 60), row.fold.culprit, call)

    def _highlight_after_calls(self, index: int, text: str) -> Highlight:
        """Highlight the time from the row's last call until its rank ended, or until now."""
        row = self.rows[index]
        end = self.extent
        ending = row.seen.death or row.seen.returned
        if ending:
            end = max(0, ending.time - row.origin) / 1e9
        start = min(end, row.end_of_spans / 1e9)
        return Highlight(index, start, end, clipped(text, 60), row.fold.culprit, None)

    def _row_json(self, row: Row) -> RowJson:
        lost = row.lost.text if row.lost else ""
        return {
            "label": row.label,
            "rank": row.fold.shown,
            "culprit": row.culprit,
            "lost": lost,
            "note": self._note(row),
        }

    def _note(self, row: Row) -> str:
        fold = row.fold
        if fold.shown not in self.cell.ranks:
            if fold.shown in self.cell.idle:
                return "did not run this cell"
            return "not in the trace"
        notes = []
        if fold.mixed:
            notes.append(f"these ranks may differ; only rank {fold.shown} is drawn")
        elif len(fold.ranks) > 1:
            notes.append(f"times of rank {fold.shown}")
        if row.seen.unread:
            notes.append(f"{row.seen.unread:,} earlier records were not read")
        elif row.seen.overwritten:
            notes.append("earlier records are overwritten")
        return "; ".join(notes)


def _box(index: int, row: Row, call: Call) -> BoxJson:
    end = row.seen.now
    if call.finished or call.state == State.REFUSED:
        end = call.end
    start = max(0, call.start - row.origin)
    return BoxJson(index, start / 1e9, max(start, end - row.origin) / 1e9)


def _what_it_did(rank: int, finding: Finding) -> str:
    """Return the text of the finding's side that this rank is on, if any."""
    for side in finding.sides:
        if rank in side.ranks:
            return side.what
    return ""


def _start_of_context(row: Row, time: float) -> float:
    """Return the start of the few spans that lead up to `time`."""
    earlier = row.spans["start"][row.spans["start"] < time * 1e9]
    if len(earlier) <= _SPANS_BEFORE_DIVERGENCE:
        return 0.0
    return float(earlier[-_SPANS_BEFORE_DIVERGENCE] / 1e9)


def _call_json(call: Call) -> CallJson:
    name = call.name
    if call.kind in (Kind.TRACE, Kind.COMPILE):
        name = call.operation.reason
    lane = ""
    if call.kind == Kind.COLLECTIVE:
        lane = f"{call.group_id:x}"
    description = _description(title(call), name, call.frame)
    counts = _POSITION_NOUNS.get(call.kind, "")
    description.update({"status": status(call), "key": call_key(call), "lane": lane, "counts": counts})
    return description


def _lost_json(lost: LostTime) -> CallJson:
    """Describe lost time like a call, so that it too has a tooltip and can be selected."""
    return _description("lost time", lost.reason, lost.frame)


def _description(heading: str, name: str, frame: Frame | None) -> CallJson:
    file, line, where = "", 0, ""
    if frame:
        file, line, where = frame.file, frame.line, f"{frame}  {frame.code.strip()}"
    return {
        "title": clipped(heading, 120),
        "name": clipped(name, 200),
        "file": clipped(file),
        "line": line,
        "where": clipped(where, 120),
    }


def _merge(spans: Spans, grain: float) -> tuple[Spans, np.ndarray]:
    """Merge neighbours of one style that are too close to tell apart. Also return how many spans each result holds.

    `grain` is in nanoseconds. At most one merged span of each style starts per grain, which bounds their number.
    """
    grain = max(grain, 1.0)
    merged, counts = [], []
    for style in np.unique(spans["style"]):
        same_style = spans[spans["style"] == style]
        start, end = same_style["start"], same_style["end"]
        is_long = end - start > 4 * grain
        # These compare each span but the first with those before it.
        follows_gap = start[1:] - np.maximum.accumulate(end)[:-1] > grain
        in_later_grain = np.diff(start // grain) > 0
        stands_apart = (follows_gap | is_long[1:] | is_long[:-1]) & in_later_grain

        firsts = np.flatnonzero(np.concatenate([[True], stands_apart]))
        runs = same_style[firsts]
        runs["end"] = np.maximum.reduceat(end, firsts)
        merged.append(runs)
        counts.append(np.diff(firsts, append=len(same_style)))
    return np.concatenate(merged), np.concatenate(counts)
