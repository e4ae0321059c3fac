"""Export a cell in Chrome's trace-event format, which Perfetto opens.

Each rank is a process, with one track per thread or device. Unlike the dashboard, this has every record of every rank.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Required, TypedDict

from allranks.diagnosis.findings import Finding, Verdict
from allranks.trace.cell import Call, Cell, RankCell
from allranks.trace.records import KIND_NAMES, STATE_NAMES, Flag, Kind
from allranks.views.html import clipped
from allranks.views.spans import STYLES, WAIT, origins, spans_of, title

_MAX_SUMMARY = 4_000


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


class PerfettoTrace(TypedDict):
    traceEvents: list[TraceEvent]
    displayTimeUnit: str
    otherData: dict[str, str]


def perfetto(cell: Cell, verdict: Verdict) -> PerfettoTrace:
    origin_of = origins(cell)
    events: list[TraceEvent] = []
    tracks = _Tracks(first_id=cell.size + 1)  # past the ids of the processes
    for rank, seen in cell.ranks.items():
        events.append({"ph": "M", "name": "process_name", "pid": _pid(rank), "args": {"name": f"rank {rank}"}})
        events.append({"ph": "M", "name": "process_sort_index", "pid": _pid(rank), "args": {"sort_index": rank}})
        events.extend(_slices(cell, seen, origin_of[rank], tracks))
    for finding in verdict.findings:
        events.extend(_divergence_flags(cell, finding, origin_of))
    events.extend(tracks.name_events())
    summaries = [clipped(finding.summary, _MAX_SUMMARY) for finding in verdict.findings]
    about = {"cell": clipped(cell.name), "cause": verdict.cause, "summary": "; ".join(summaries)}
    return {"traceEvents": events, "displayTimeUnit": "ms", "otherData": about}


class _Tracks:
    """Assigns slices to tracks. Slices on one track must nest, so launches that overlap go on extra tracks."""

    def __init__(self, first_id: int) -> None:
        self._first_id = first_id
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
                return self._ids.setdefault(track, self._first_id + len(self._ids))
            number += 1

    def name_events(self) -> Iterator[TraceEvent]:
        for (rank, name, number), tid in self._ids.items():
            label = f"{name} (overlap {number})" if number else name
            yield {"ph": "M", "name": "thread_name", "pid": _pid(rank), "tid": tid, "args": {"name": label}}


def _pid(rank: int) -> int:
    """Perfetto reserves 0 for the idle process."""
    return rank + 1


class _Slice(NamedTuple):
    """A span in whole microseconds, since the rounding errors of fractions would break the nesting."""

    start: int
    end: int
    style: int
    event: int


def _slices(cell: Cell, seen: RankCell, origin: int, tracks: _Tracks) -> Iterator[TraceEvent]:
    spans = spans_of(seen, origin).tolist()
    slices = [_Slice(start // 1_000, end // 1_000, style, event) for start, end, style, event in spans]
    slices.sort(key=lambda span: (span.start, -span.end))
    for start, end, style, event in slices:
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
