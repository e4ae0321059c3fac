"""Write records as slices on the tracks of a Perfetto file.

There may be a million, and most differ only in a few numbers. So like calls share a template for their JSON.
"""

from __future__ import annotations

import functools
import heapq
import itertools
import json
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from allranks.trace.cell import EVENT, Call, Cell, Events, RankCell
from allranks.trace.reading.rings import select
from allranks.trace.records import ANY, KIND_NAMES, STATE_NAMES, Flag, Kind
from allranks.views.html import clipped
from allranks.views.spans import STYLES, WAIT, spans_of, title

_AT_ONCE = 4096  # slices
_MOST_TEMPLATES = 16_384

# A template is made from these fields of a record alone. Its tag and position are stand-ins for those of each call.
_FIELDS = ("operation", "site", "group", "kind", "state", "flags", "count", "peer", "tag", "seq", "thread", "device")
_SOME_TAG, _SOME_POSITION = 2_146_913_579, 2_146_802_468
_UNUSED = "%.0s"  # takes a number, and writes nothing
_NUMBERS = ',"pid":%d,"tid":%d,"ts":%d,"dur":%d}'
_TRACK_NAME = '{"ph":"M","name":"thread_name","pid":%d,"tid":%d,"args":{"name":"%s"}}'
_to_json = json.JSONEncoder(separators=(",", ":")).encode


class _Template(NamedTuple):
    track: str
    text: str  # for `%`, with the tag, position, process, track, start and duration


class Slices:
    """Writes the slices of one rank after the other."""

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self._track_ids = itertools.count(cell.size + 1)  # past the ids of the processes
        self._template = functools.lru_cache(_MOST_TEMPLATES)(self._new_template)

    def of_rank(self, seen: RankCell, pid: int, origin: int) -> Iterator[list[str]]:
        """Yield the JSON of the slices, some at a time, and then that of their tracks' names."""
        spans = spans_of(seen, origin)
        # Whole microseconds, since the rounding errors of fractions would break the nesting.
        spans["start"] //= 1_000
        spans["end"] //= 1_000
        spans = spans.take(np.lexsort((-spans["end"], spans["start"])))
        tracks: dict[str, _Tracks] = {}
        for first in range(0, len(spans), _AT_ONCE):
            some = spans[first : first + _AT_ONCE]
            events = select(seen.events, some["event"])
            templates = map(self._template, some["style"].tolist(), *_shared_fields(events))
            numbers = some["start"], some["end"], events["tag"], events["seq"]
            slices = []
            for (track, text), start, end, tag, position in zip(templates, *(each.tolist() for each in numbers)):
                if track not in tracks:
                    tracks[track] = _Tracks(self._track_ids)
                slices.append(text % (tag, position, pid, tracks[track].place(start, end), start, end - start))
            yield slices
        for name, own in tracks.items():
            labels = [name, *(f"{name} (overlap {number})" for number in range(1, len(own.ids)))]
            yield [_TRACK_NAME % (pid, tid, label) for tid, label in zip(own.ids, labels)]

    def _new_template(self, style: int, *fields: int) -> _Template:
        events = np.zeros(1, EVENT)
        events[list(_FIELDS)] = fields
        call = self._cell.call(0, events[0])
        name = title(call)
        if style == WAIT:
            name = f"wait for {name}"
        text = _to_json({"ph": "X", "name": clipped(name), "cat": STYLES[style], "args": _details(call)})
        return _Template(_track_name(call), _with_gaps(text.removesuffix("}")) + _NUMBERS)


def _with_gaps(text: str) -> str:
    """Put gaps for a tag and a position in the place of the stand-ins. A call may show neither."""
    text = text.replace("%", "%%")
    before, tag, after = text.partition(str(_SOME_TAG))
    text = f"{before}%d{after}" if tag else _UNUSED + text
    before, position, after = text.rpartition(str(_SOME_POSITION))
    return f"{before}%d{after}" if position else text + _UNUSED


def _shared_fields(events: Events) -> list[list[int]]:
    """The columns of `_FIELDS`, without what tells like calls apart."""
    columns = {name: events[name] for name in _FIELDS}
    columns["tag"] = np.where(events["tag"] == ANY, ANY, _SOME_TAG)
    columns["seq"] = np.where(events["seq"], _SOME_POSITION, 0)
    columns["device"] = np.where(events["kind"] == Kind.MARK, events["device"], 0)  # others are numbered there
    return [column.tolist() for column in columns.values()]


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


class _Tracks:
    """The tracks of one thread or device. Slices on a track must nest, so calls that overlap go on extra ones."""

    def __init__(self, new_ids: Iterator[int]) -> None:
        self._new_ids = new_ids
        self.ids = [next(new_ids)]
        self._open_ends: list[list[int]] = [[]]  # by the track's number, the outermost slice's first
        self._latest = 0  # the extra track that was used last
        self._busy: list[tuple[int, int]] = []  # a heap of extra tracks: when each is free again, and its number
        self._free: list[int] = []  # a heap of the others

    def place(self, start: int, end: int) -> int:
        """Return the id of a track on which the slice nests. Slices must come in order of their start."""
        ends = self._open_ends[0]
        while ends and ends[-1] <= start:
            ends.pop()
        if ends and end > ends[-1]:
            return self._place_on_extra_track(start, end)
        ends.append(end)
        return self.ids[0]

    def _place_on_extra_track(self, start: int, end: int) -> int:
        """Only the latest is tried before a free one, since there may be a track for each of many open requests."""
        ends = self._open_ends[self._latest]
        while ends and ends[-1] <= start:
            ends.pop()
        if ends and end <= ends[-1]:
            ends.append(end)
            return self.ids[self._latest]
        self._latest = self._take_free_track(start)
        self._open_ends[self._latest] = [end]
        heapq.heappush(self._busy, (end, self._latest))
        return self.ids[self._latest]

    def _take_free_track(self, time: int) -> int:
        while self._busy and self._busy[0][0] <= time:
            _, number = heapq.heappop(self._busy)
            heapq.heappush(self._free, number)
        if self._free:
            return heapq.heappop(self._free)
        self.ids.append(next(self._new_ids))
        self._open_ends.append([])
        return len(self.ids) - 1
