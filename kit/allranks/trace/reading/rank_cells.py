"""Cut one cell out of all that is known of a rank."""

from __future__ import annotations

import bisect
from typing import TypeVar

import msgspec
import numpy as np

from allranks.trace import records
from allranks.trace.cell import NO_EVENTS, Events, RankCell, RankNumbers
from allranks.trace.entries.base import Entry
from allranks.trace.entries.cells import Begin, Cut, End, Return
from allranks.trace.entries.memory import DeviceMemory, HostMemory, MemoryGains, MemoryUse
from allranks.trace.entries.nans import Nan, NanMessage, NanResult
from allranks.trace.entries.nccl import NcclProcess, NcclStatus
from allranks.trace.entries.numbers import Inside, Profile, Rounding, SketchedFunction, Sketches
from allranks.trace.entries.process import (
    TEARDOWN,
    Death,
    Exit,
    Identity,
    Message,
    Plan,
    ProcessState,
    Settings,
    Stack,
    Stop,
)
from allranks.trace.entries.startup import Backend, Child, Join
from allranks.trace.entries.values import Digests
from allranks.trace.entries.variables import Variables
from allranks.trace.masks import has_flag, is_joint_compilation
from allranks.trace.reading import lifecycle
from allranks.trace.reading.rank_trace import RankTrace
from allranks.trace.reading.rings import Contents, join, select
from allranks.trace.records import Flag, Kind, State

T = TypeVar("T", bound=Entry)
M = TypeVar("M", bound=MemoryUse)


class _Until:
    """A rank's status entries up to `last`, the entry with which the evidence for a cell ends, if there is one."""

    def __init__(self, trace: RankTrace, last: Cut | End | None) -> None:
        self._trace = trace
        self._time = last.time if last else 2**63 - 1

    def holds(self, entry: Entry) -> bool:
        return bool(entry.time <= self._time)  # type: ignore[attr-defined]

    def all(self, kind: type[T]) -> list[T]:
        return [entry for entry in self._trace.all(kind) if self.holds(entry)]

    def first(self, kind: type[T]) -> T | None:
        for entry in self._trace.all(kind):
            if self.holds(entry):
                return entry
        return None

    def latest(self, kind: type[T]) -> T | None:
        for entry in reversed(self._trace.all(kind)):
            if self.holds(entry):
                return entry
        return None

    def of_cell(self, kind: type[T], cell: int) -> T | None:
        entry = self._trace.of_cell(kind, cell)
        if entry and self.holds(entry):
            return entry
        return None


def rank_cell(rank: int, trace: RankTrace, rings: list[Contents], number: int, past_cut: bool) -> RankCell:
    """Build a rank's part of cell `number` from what was read of its `rings`.

    It is as it stood at the cell's verdict or, with `past_cut`, as it stands now.
    """
    begin = trace.of_cell(Begin, number)
    began = begin.time if begin else trace.clock
    cut = None if past_cut else trace.of_cell(Cut, number)
    # Later cells are no evidence for this one, but a process that has none is followed to its exit.
    goes_on = _goes_on_to_exit(trace, begin)
    last: Cut | End | None = cut
    if not cut and not goes_on:
        last = trace.of_cell(End, number)
    until = _Until(trace, last)
    end = until.of_cell(End, number)
    death = until.first(Death)  # a rank may announce its own, and knows best

    events, earlier = _split_by_cell(rings, number)
    if cut:
        events = _as_of(events, cut.time)
    seen = RankCell(
        rank=rank,
        events=events,
        now=_end_of_evidence(trace, last, death),
        origin=began,
        earlier=earlier,
        returned=until.of_cell(Return, number),
        ended=end is not None,
        death=death,
        messages=tuple(message for message in until.all(Message) if message.time >= began),
        nccl_process=until.latest(NcclProcess),
        nccl=until.latest(NcclStatus),
        settings=_settings(trace, number),
        plans=tuple(trace.up_to_cell(Plan, number)),
        digests=trace.during_cell(Digests, number),
        nan=next(reversed(trace.during_cell(Nan, number)), None),
        nan_message=trace.of_cell(NanMessage, number),
        nan_results=trace.during_cell(NanResult, number),
        timing=trace.timing_of(number),
        variables=_best_answers(trace, number),
        torn=records.STATUS in trace.damaged,  # a lost line may be the one that tells of the rank's end or death
    )
    _add_state_of_rings(seen, rings, number)
    seen.host_memory = _samples_between(trace.all(HostMemory), began, seen.now)
    seen.device_memory = _samples_between(trace.all(DeviceMemory), began, seen.now)
    seen.memory_gains = [gains for gains in trace.all(MemoryGains) if began <= gains.since <= seen.now]
    if identity := trace.last(Identity):
        seen.origin, seen.host = max(began, identity.time), identity.host
        seen.pid = identity.pid
    if condition := until.latest(ProcessState):
        if condition.state == "running":
            seen.resumed = condition.time
        else:
            seen.condition = condition
    stack = until.latest(Stack)
    if stack and stack.time >= began:
        _add_stack(seen, stack, cut, end)
    if begin:
        _add_lifecycle(seen, begin, until, goes_on)
    if begin and begin.numbers:
        seen.numbers = _numbers(trace, number)
    return seen


def _numbers(trace: RankTrace, number: int) -> RankNumbers:
    return RankNumbers(
        functions=trace.during_cell(SketchedFunction, number),
        calls=trace.during_cell(Sketches, number),
        roundings=trace.during_cell(Rounding, number),
        profiles=trace.during_cell(Profile, number),
        inside=next(iter(trace.during_cell(Inside, number)), None),
    )


def _goes_on_to_exit(trace: RankTrace, begin: Begin | None) -> bool:
    if begin and begin.recorded:
        return True
    return any(step.step == TEARDOWN for step in trace.all(Exit))


def _end_of_evidence(trace: RankTrace, last: Cut | End | None, death: Death | None) -> int:
    if last:
        return last.time
    if death:
        return death.time
    return trace.clock


def _settings(trace: RankTrace, number: int) -> dict[str, str]:
    settings: dict[str, str] = {}
    for update in trace.up_to_cell(Settings, number):
        if settings:
            settings = settings | update.values
        else:
            settings = update.values  # no copy, since most ranks share this one
    return settings


def _samples_between(samples: list[M], begin: int, end: int) -> list[M]:
    """A cell's samples of memory. The latest earlier one stands for its beginning, since a short cell has no other."""
    first = bisect.bisect_left(samples, begin, key=lambda sample: sample.time)
    own = samples[first : bisect.bisect_right(samples, end, key=lambda sample: sample.time)]
    if first == 0:
        return own
    return [msgspec.structs.replace(samples[first - 1], time=begin), *own]


def _add_state_of_rings(seen: RankCell, rings: list[Contents], number: int) -> None:
    for ring in rings:
        seen.unread += ring.unread
        if ring.unread or _begins_inside(ring.events, number):
            seen.overwritten = True
        if ring.torn:
            seen.torn = True
        if ring.damaged:
            seen.damaged = True


def _add_lifecycle(seen: RankCell, begin: Begin, until: _Until, goes_on: bool) -> None:
    """Add the start-up and exit of a recorded process, or the exit of a script."""
    seen.backend, seen.children = until.latest(Backend), until.all(Child)
    if begin.recorded:
        lifecycle.add(seen, until.all(Join), until.latest(Exit), until.latest(Stop))
    elif begin.is_script:
        step = None
        if goes_on or not seen.ended:
            step = until.latest(Exit)
        lifecycle.add(seen, [], step, until.latest(Stop))


def _add_stack(seen: RankCell, stack: Stack, cut: Cut | None, end: End | None) -> None:
    """Add a stack. It holds until the rank begins or completes a call, or comes to the end of its code."""
    for ending in (seen.returned, end):
        if ending and stack.time < ending.time:
            return
    events = seen.events
    completions = events["end"][events["state"] == State.DONE]
    has_moved_on = stack.time < max(events["start"].max(initial=0), completions.max(initial=0))
    # At a timeout or an interrupt, stacks are taken for the verdict, also of ranks that never pause.
    is_for_verdict = cut is not None and cut.reason != "finding"
    if has_moved_on and not is_for_verdict:
        seen.passed_stack = stack
    else:
        seen.stack = stack


def _begins_inside(events: Events, number: int) -> bool:
    """Whether a ring has lost records, and its oldest is already of this cell."""
    if not len(events):
        return False
    return bool(events["serial"][0] > 1 and events["cell"][0] >= number)


def _split_by_cell(rings: list[Contents], number: int) -> tuple[Events, Events]:
    """The cell's own records, and those of earlier cells that may pair with them."""
    own, earlier = [], []
    for ring in rings:
        events = ring.events
        if not len(events):
            continue
        cells = events["cell"]
        of_cell = select(events, cells == number)
        if len(of_cell):
            own.append(of_cell)
        if cells.min() < number:
            earlier.append(select(events, _may_span_cells(events) & (cells < number)))
    if not earlier:
        return _in_order_of_time(own), NO_EVENTS
    return _in_order_of_time(own), join(earlier)


def _may_span_cells(events: Events) -> np.ndarray:
    spanning: np.ndarray = (events["kind"] == Kind.BARRIER) | has_flag(events, Flag.BACKGROUND)
    spanning |= is_joint_compilation(events)
    spanning |= (events["kind"] == Kind.RECEIVE) & (events["state"] == State.PENDING)
    return spanning


def _in_order_of_time(rings: list[Events]) -> Events:
    """Merge the records of several rings."""
    if not rings:
        return NO_EVENTS
    if len(rings) == 1:
        return rings[0]
    # One rank has one clock, but it may step back: that must not reorder a ring.
    times = np.concatenate([np.maximum.accumulate(events["start"]) for events in rings])
    return select(join(rings), np.argsort(times, kind="stable"))


def _as_of(events: Events, time: int) -> Events:
    """The records as they stood at `time`. A later refusal stays, since it counts as a wait anyway."""
    events = join([select(events, events["start"] <= time)])
    later = (events["end"] > time) & (events["state"] != State.REFUSED)
    events["state"][later] = State.ENTERED
    events["end"][later] = 0
    return events


def _best_answers(trace: RankTrace, number: int) -> Variables | None:
    """The last answers that a rank was asked for in a cell, or else the last that it gave by itself."""
    best = None
    for answers in trace.during_cell(Variables, number):
        is_worse = answers.unasked and best is not None and not best.unasked
        if answers.cell == number and not is_worse:
            best = answers
    return best
