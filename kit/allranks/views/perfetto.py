"""Export a cell in Chrome's trace-event format, which Perfetto opens.

Each rank is a process, with one track per thread or device. Unlike the dashboard, this shows every rank.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Required, TypedDict

import numpy as np

from allranks.diagnosis.findings import Finding, Verdict
from allranks.trace.cell import Cell, RankCell
from allranks.trace.reading.rings import select
from allranks.views.html import clipped
from allranks.views.perfetto_slices import Slices
from allranks.views.spans import is_over, origins

_MAX_SUMMARY = 4_000
_MAX_RECORDS = 1_000_000  # about 250 MB, which a browser can still load


class TraceEvent(TypedDict, total=False):
    ph: Required[str]  # i for an instant, M for metadata
    name: Required[str]
    pid: Required[int]
    args: Required[Mapping[str, object]]
    cat: str
    ts: int  # microseconds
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
        for events in self._events():
            yield separator + ",\n".join(events)
            separator = ",\n"
        yield f'\n], "displayTimeUnit": "ms", "otherData": {json.dumps(about)}}}\n'

    def _events(self) -> Iterator[Iterable[str]]:
        """Yield the events as JSON, some at a time."""
        cell, origin_of = self._cell, origins(self._cell)
        slices = Slices(cell)
        for rank, seen in cell.ranks.items():
            pid = _pid(rank)
            shown = dataclasses.replace(seen, events=select(seen.events, self._rows[rank]))
            events: list[TraceEvent] = [
                {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": f"rank {rank}"}},
                {"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": rank}},
            ]
            if omitted := len(seen.events) + seen.unread - len(shown.events):
                events.append(_omission_flag(shown, omitted, origin_of[rank]))
            yield map(json.dumps, events)
            yield from slices.of_rank(shown, pid, origin_of[rank])
        for finding in self._verdict.findings:
            for flag in _divergence_flags(cell, finding, origin_of):
                yield [json.dumps(flag)]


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


def _pid(rank: int) -> int:
    """Return a rank's process id in the file. Perfetto reserves 0 for the idle process."""
    return rank + 1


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
