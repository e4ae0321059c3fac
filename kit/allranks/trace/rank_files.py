"""One rank's files, and what they say about one of its cells."""

from __future__ import annotations

import bisect
from collections import defaultdict
from typing import TypeVar, cast

import numpy as np

from allranks.trace import entries, recorded, records
from allranks.trace.cell import NO_EVENTS, Events, RankCell
from allranks.trace.entries import Aftermath, Begin, Cut, End, Entry, Return
from allranks.trace.masks import is_joint_compilation
from allranks.trace.records import Flag, Kind, State
from allranks.trace.rings import Contents, join, select

T = TypeVar("T", bound=Entry)


class RankFiles:
    """One rank's files, and the entries of its status journal."""

    def __init__(self) -> None:
        self.files: dict[str, bytes | bytearray] = {}
        self.damaged: set[str] = set()  # the journals with lines that could not be read
        self._entries: dict[type, list[Entry]] = defaultdict(list)
        self._cells: dict[type, list[int]] = defaultdict(list)  # for each of those, the cell that had begun last
        self._current_cell = 0
        self._of_cell: dict[tuple[type, int], Entry] = {}

    def all(self, kind: type[T]) -> list[T]:
        return cast("list[T]", self._entries.get(kind, []))

    def last(self, kind: type[T]) -> T | None:
        return self.all(kind)[-1] if self.all(kind) else None

    def of_cell(self, kind: type[T], cell: int) -> T | None:
        return cast("T | None", self._of_cell.get((kind, cell)))

    def up_to_cell(self, kind: type[T], cell: int) -> list[T]:
        """The entries that were written before any later cell began."""
        return self.all(kind)[: bisect.bisect_right(self._cells.get(kind, []), cell)]

    def during_cell(self, kind: type[T], cell: int) -> list[T]:
        cells = self._cells.get(kind, [])
        return self.all(kind)[bisect.bisect_left(cells, cell) : bisect.bisect_right(cells, cell)]

    def add(self, entry: Entry) -> None:
        if isinstance(entry, Begin):
            self._current_cell = entry.cell
        self._entries[type(entry)].append(entry)
        self._cells[type(entry)].append(self._current_cell)
        if isinstance(entry, Begin | Return | End | Cut | Aftermath | entries.Variables | entries.NanMessage):
            self._of_cell.setdefault((type(entry), entry.cell), entry)

    @property
    def clock(self) -> int:
        text = bytes(self.files.get(records.CLOCK, b"")).strip()
        return int(text) if text.isdigit() and len(text) < 20 else 0


def rank_cell(rank: int, seen: RankFiles, rings: list[Contents], number: int, past_cut: bool) -> RankCell:
    begin, cut, end = seen.of_cell(Begin, number), seen.of_cell(Cut, number), seen.of_cell(End, number)
    cut = None if past_cut else cut
    identity = seen.last(entries.Identity)
    began = begin.time if begin else seen.clock
    is_recorded = bool(begin and begin.recorded)
    # Later cells are no evidence for this one. A recorded process has none, and goes on to its exit.
    goes_on = is_recorded or any(step.step == entries.TEARDOWN for step in seen.all(entries.Exit))
    last = cut or (None if goes_on else end)
    until = last.time if last else 2**63 - 1

    def in_time(entry: T | None) -> T | None:
        return entry if entry is not None and entry.time <= until else None  # type: ignore[attr-defined]

    def latest(kind: type[T]) -> T | None:
        return next(filter(in_time, reversed(seen.all(kind))), None)

    events, earlier = _split_by_cell([ring.events for ring in rings], number)
    condition, stack = latest(entries.ProcessState), latest(entries.Stack)
    death = next(filter(in_time, seen.all(entries.Death)), None)  # a rank may announce its own, and knows best
    events = _as_of(events, cut.time) if cut else events
    now = last.time if last else death.time if death else seen.clock
    settings: dict[str, str] = {}
    for update in seen.up_to_cell(entries.Settings, number):
        settings = settings | update.values if settings else update.values
    found = RankCell(
        rank=rank,
        events=events,
        now=now,
        origin=max(began, identity.time if identity else 0),
        host=identity.host if identity else "",
        earlier=earlier,
        returned=in_time(seen.of_cell(Return, number)),
        ended=in_time(end) is not None,
        death=death,
        condition=condition if condition and condition.state != "running" else None,
        messages=tuple(message for message in seen.all(entries.Message) if began <= message.time <= until),
        settings=settings,
        plans=tuple(seen.up_to_cell(entries.Plan, number)),
        digests=seen.during_cell(entries.Digests, number),
        nan=next(reversed(seen.during_cell(entries.Nan, number)), None),
        nan_message=seen.of_cell(entries.NanMessage, number),
        variables=seen.of_cell(entries.Variables, number),
        overwritten=any(ring.unread or _begins_inside(ring.events, number) for ring in rings),
        unread=sum(ring.unread for ring in rings),
        # A lost line may be the one that tells of the rank's end or death.
        torn=any(ring.torn for ring in rings) or records.STATUS in seen.damaged,
        damaged=any(ring.damaged for ring in rings),
        resumed=condition.time if condition and condition.state == "running" else 0,
    )
    if stack and stack.time >= began:
        _add_stack(found, stack, cut, in_time(end))
    if is_recorded:
        joins = list(filter(in_time, seen.all(entries.Join)))
        recorded.add_lifecycle(found, joins, latest(entries.Exit), latest(entries.Stop))
    elif begin and begin.is_script:
        step = latest(entries.Exit) if goes_on or not found.ended else None
        recorded.add_lifecycle(found, [], step, latest(entries.Stop))
    return found


def _add_stack(seen: RankCell, stack: entries.Stack, cut: Cut | None, end: End | None) -> None:
    """A stack holds until the rank begins or completes a call, or comes to the end of its code."""
    if any(stack.time < ending.time for ending in (seen.returned, end) if ending):
        return
    events = seen.events
    completions = events["end"][events["state"] == State.DONE]
    has_moved_on = stack.time < max(events["start"].max(initial=0), completions.max(initial=0))
    # At a timeout or an interrupt, stacks are taken for the verdict, also of ranks that never pause.
    if not has_moved_on or (cut and cut.reason != "finding"):
        seen.stack = stack
    else:
        seen.passed_stack = stack


def _begins_inside(events: Events, number: int) -> bool:
    return bool(len(events) and events["serial"][0] > 1 and events["cell"][0] >= number)


def _split_by_cell(rings: list[Events], number: int) -> tuple[Events, Events]:
    """The cell's own records, and those of earlier cells that may pair with them."""
    own, earlier = [], []
    for events in filter(len, rings):
        cells = events["cell"]
        own.append(select(events, cells == number))
        if cells.min() < number:
            spanning = (events["kind"] == Kind.BARRIER) | (events["flags"] & Flag.BACKGROUND > 0)
            spanning |= is_joint_compilation(events)
            spanning |= (events["kind"] == Kind.RECEIVE) & (events["state"] == State.PENDING)
            earlier.append(select(events, spanning & (cells < number)))
    own = list(filter(len, own))
    if len(own) > 1:
        # One rank has one clock, but it may step back: that must not reorder a ring.
        times = np.concatenate([np.maximum.accumulate(events["start"]) for events in own])
        own = [select(join(own), np.argsort(times, kind="stable"))]
    return own[0] if own else NO_EVENTS, join(earlier) if earlier else NO_EVENTS


def _as_of(events: Events, time: int) -> Events:
    """The records as they stood at `time`. A later refusal stays, since it counts as a wait anyway."""
    events = join([select(events, events["start"] <= time)])
    later = (events["end"] > time) & (events["state"] != State.REFUSED)
    events["state"][later] = State.ENTERED
    events["end"][later] = 0
    return events
