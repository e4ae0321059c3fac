"""Export a cell in Chrome's trace-event format, which Perfetto opens.

Each rank is a process, with one track per thread or device. Unlike the dashboard, this shows every rank.
"""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Required, TypedDict

import numpy as np

from allranks.diagnosis.findings import Finding, Verdict
from allranks.trace.cell import Call, Cell, RankCell
from allranks.trace.reading.rings import select
from allranks.trace.records import KIND_NAMES, STATE_NAMES, Flag, Kind
from allranks.views.html import clipped
from allranks.views.spans import STYLES, WAIT, is_over, origins, spans_of, title

_MAX_SUMMARY = 4_000
_MAX_RECORDS = 1_000_000  # about 250 MB, which a browser can still load


class TraceEvent(TypedDict, total=False):
    ph: Required[str]  # X for a slice, i for an instant, M for metadata
    name: Required[str]
    pid: Required[int]
    args: Required[Mapping[str, object]]
    cat: str
    tid: int
    ts: int  # microseconds
    dur: int
    s: str  # an instant's scope


class Export:
    """A cell as one file for Perfetto. It is made piece by piece, so that its size does not count against memory."""

    def __init__(self, cell: Cell, verdict: Verdict, max_records: int = _MAX_RECORDS) -> None:
        self._cell, self._verdict = cell, verdict
        self._rows = _choose_rows(cell, verdict, max_records)
        shown = total = 0
        for rank, seen in cell.ranks.items():
            shown += len(self._rows[rank])
            total += len(seen.events) + seen.unread
        self.left_out = ""  # the end of a sentence about the file
        if shown < total:
            self.left_out = (
                f"holds {shown:,} of {total:,} records: the last of each rank, its open calls, "
                "and what was read around the divergence."
            )

    def text(self) -> Iterator[str]:
        summaries = [clipped(finding.summary, _MAX_SUMMARY) for finding in self._verdict.findings]
        about = {"cell": clipped(self._cell.name), "cause": self._verdict.cause, "summary": "; ".join(summaries)}
        if self.left_out:
            about["left out"] = f"This file {self.left_out}"
        yield '{"traceEvents": ['
        separator = "\n"
        for event in self._events():
            yield separator + json.dumps(event)
            separator = ",\n"
        yield f'\n], "displayTimeUnit": "ms", "otherData": {json.dumps(about)}}}\n'

    def _events(self) -> Iterator[TraceEvent]:
        cell, origin_of = self._cell, origins(self._cell)
        track_ids = itertools.count(cell.size + 1)  # past the ids of the processes
        for rank, seen in cell.ranks.items():
            yield {"ph": "M", "name": "process_name", "pid": _pid(rank), "args": {"name": f"rank {rank}"}}
            yield {"ph": "M", "name": "process_sort_index", "pid": _pid(rank), "args": {"sort_index": rank}}
            shown = dataclasses.replace(seen, events=select(seen.events, self._rows[rank]))
            tracks = _Tracks(track_ids)
            yield from _slices(cell, shown, origin_of[rank], tracks)
            yield from tracks.name_events()
            if omitted := len(seen.events) + seen.unread - len(shown.events):
                yield _omission_flag(shown, omitted, origin_of[rank])
        for finding in self._verdict.findings:
            yield from _divergence_flags(cell, finding, origin_of)


def _choose_rows(cell: Cell, verdict: Verdict, limit: int) -> dict[int, np.ndarray]:
    """Choose the rows to export, by rank. Each rank has an equal share of what the shorter ones leave."""
    marks: Mapping[int, int] = {}
    if verdict.findings:
        marks = verdict.findings[0].marks
    rows = {}
    for done, seen in enumerate(sorted(cell.ranks.values(), key=lambda seen: len(seen.events))):
        share, events = limit // (len(cell.ranks) - done), seen.events
        chosen = np.arange(len(events), dtype=np.int32)
        if len(events) > share:
            distance = len(events) - chosen
            marked = np.flatnonzero(events["start"] == marks.get(seen.rank, -1))
            if len(marked):
                distance = np.minimum(distance, abs(chosen - marked[-1]))
            distance[~is_over(events["state"])] = 0
            chosen = np.sort(chosen[np.argsort(distance, kind="stable")[:share]])
        rows[seen.rank] = chosen
        limit -= len(chosen)
    return rows


def _omission_flag(shown: RankCell, count: int, origin: int) -> TraceEvent:
    """Flag the records that are left out, since Perfetto does not show a file's own notes on its timeline."""
    time = int(shown.events["start"].min(initial=shown.now))
    return {
        "ph": "i",
        "s": "p",
        "name": f"{count:,} records are left out",
        "cat": "left out",
        "pid": _pid(shown.rank),
        "ts": max(0, time - origin) // 1_000,
        "args": {"records": count},
    }


class _Tracks:
    """Assigns slices to tracks. Slices on one track must nest, so launches that overlap go on extra tracks."""

    def __init__(self, new_ids: Iterator[int]) -> None:
        self._new_ids = new_ids
        self._ids: dict[tuple[int, str, int], int] = {}  # by rank, name, and number among the tracks of that name
        self._open_ends: dict[tuple[int, str, int], list[int]] = defaultdict(list)  # the outermost slice's first

    def place(self, rank: int, name: str, start: int, end: int) -> int:
        """Return the id of the first track on which the slice nests. Slices must come in order of their start."""
        number = 0
        while True:
            track = rank, name, number
            ends = self._open_ends[track]
            while ends and ends[-1] <= start:
                ends.pop()
            if not ends or end <= ends[-1]:
                ends.append(end)
                if track not in self._ids:
                    self._ids[track] = next(self._new_ids)
                return self._ids[track]
            number += 1

    def name_events(self) -> Iterator[TraceEvent]:
        for (rank, name, number), tid in self._ids.items():
            label = name
            if number:
                label += f" (overlap {number})"
            yield {"ph": "M", "name": "thread_name", "pid": _pid(rank), "tid": tid, "args": {"name": label}}


def _pid(rank: int) -> int:
    """Return a rank's process id in the file. Perfetto reserves 0 for the idle process."""
    return rank + 1


def _slices(cell: Cell, seen: RankCell, origin: int, tracks: _Tracks) -> Iterator[TraceEvent]:
    spans = spans_of(seen, origin)
    # Whole microseconds, since the rounding errors of fractions would break the nesting.
    spans["start"] //= 1_000
    spans["end"] //= 1_000
    for span in spans[np.lexsort((-spans["end"], spans["start"]))]:
        start, end, style, event = span.item()
        call = cell.call(seen.rank, seen.events[event])
        name = title(call)
        if style == WAIT:
            name = f"wait for {name}"
        yield {
            "ph": "X",
            "name": clipped(name),
            "cat": STYLES[style],
            "pid": _pid(seen.rank),
            "tid": tracks.place(seen.rank, _track_name(call), start, end),
            "ts": start,
            "dur": end - start,
            "args": _details(call),
        }


def _track_name(call: Call) -> str:
    if call.kind == Kind.MARK:
        return f"device {call.device}"
    if call.flags & Flag.BACKGROUND:
        return f"thread {call.thread}"
    return "cell"


def _details(call: Call) -> dict[str, object]:
    """Return what Perfetto shows for a selected slice, without the empty fields."""
    details: dict[str, object] = {
        "kind": KIND_NAMES.get(call.kind),
        "state": STATE_NAMES.get(call.state),
        "function": clipped(call.name),
        "reason": clipped(call.operation.reason),
    }
    if call.kind == Kind.UNTRACED:
        details["peers"] = "unknown"
    else:
        details["group"] = clipped(call.group.ranks)
        details["position"] = call.seq
    if call.frame:
        details["line"] = clipped(f"{call.frame.file}:{call.frame.line}")
    return {name: value for name, value in details.items() if value}


def _divergence_flags(cell: Cell, finding: Finding, origin_of: Mapping[int, int]) -> Iterator[TraceEvent]:
    culprits = frozenset(finding.culprits)
    summary = clipped(finding.summary, _MAX_SUMMARY)
    involved = culprits | finding.marks.keys()
    for rank in sorted(involved & cell.ranks.keys()):
        time = _time_of_divergence(cell.ranks[rank], finding)
        yield {
            "ph": "i",
            "s": "p",
            "name": f"divergence: {finding.cause}",
            "cat": "divergence",
            "pid": _pid(rank),
            "ts": max(0, time - origin_of[rank]) // 1_000,
            "args": {"summary": summary, "culprit": rank in culprits},
        }


def _time_of_divergence(seen: RankCell, finding: Finding) -> int:
    if seen.rank in finding.marks:
        return finding.marks[seen.rank]
    ending = seen.death or seen.returned
    if ending:
        return ending.time
    return seen.now
