"""What one rank is in the middle of."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from allranks.runtimes.messages import classify
from allranks.trace.cell import Call, Cell, RankCell
from allranks.trace.entries.base import Frame, innermost_of_user
from allranks.trace.masks import has_flag, is_only_matched, is_progress
from allranks.trace.records import Flag, Kind, State

_MOST_OPEN = 512
_MOST_RECENT = 20


@dataclass
class Activity:
    """A rank has two actors that can each be stuck: its host thread, and the queue of programs on its devices."""

    host: list[Call] = field(default_factory=list)  # several only in an MPI wait for several requests
    device: Call | None = None  # the oldest unfinished one, which all later ones queue behind
    background: list[Call] = field(default_factory=list)
    posted: list[Call] = field(default_factory=list)  # non-blocking MPI calls that nobody waits for yet
    compiling: Call | None = None
    program: Call | None = None  # an unfinished executable that may still make MPI calls
    inline: bool = False  # the host cannot go on before the device does

    @property
    def calls(self) -> list[Call]:
        """The calls in which it may be waiting."""
        if self.device:
            return [*self.host, self.device, *self.background]
        return [*self.host, *self.background]

    def add(self, call: Call) -> None:
        """File an open call under the actor that it occupies. Older calls must come first."""
        is_compilation = call.kind in (Kind.TRACE, Kind.COMPILE)
        is_launched = call.state in (State.ENTERED, State.PENDING) and call.is_launch
        if call.state == State.PENDING and not is_launched:
            self.posted.append(call)
        elif call.is_background:
            if not is_compilation and call.kind != Kind.PROGRAM:
                self.background.append(call)
        elif is_compilation:
            self.compiling = call
        elif is_launched:
            self.inline |= call.state == State.ENTERED
            self._add_to_device(call)
        elif call.flags & Flag.IN_PROGRAM:
            self._add_to_device(call)
        else:
            self.host.append(call)

    def _add_to_device(self, call: Call) -> None:
        if call.kind == Kind.PROGRAM:
            if self.program is None:
                self.program = call
        elif self.device is None:
            self.device = call


def activity(cell: Cell, seen: RankCell) -> Activity:
    """What a rank is in the middle of, going by its open records."""
    events, earlier = seen.events, seen.earlier
    is_over = (events["state"] == State.DONE) | (events["state"] == State.FAILED) | is_only_matched(events)
    rows = np.flatnonzero(~is_over)
    if len(rows) > 2 * _MOST_OPEN:
        rows = np.concatenate([rows[:_MOST_OPEN], rows[-_MOST_OPEN:]])
    now = Activity(inline=seen.returned is not None)
    for row in rows:
        call = cell.call(seen.rank, events[row])
        if call.kind != Kind.MARK:
            now.add(call)
    for event in earlier[(earlier["kind"] == Kind.BARRIER) & (earlier["state"] == State.ENTERED)]:
        if event["flags"] & Flag.BACKGROUND:  # this cell may be waiting for that thread
            now.background.append(cell.call(seen.rank, event))
    if seen.error and lost_its_peer(seen) and not now.calls:
        now.host = _where_it_gave_up(cell, seen, innermost_of_user(seen.error.frames))
    return now


def _where_it_gave_up(cell: Cell, seen: RankCell, line: Frame | None) -> list[Call]:
    """The call that raised at `line`, or else the last one. It is still the place where the rank waited."""
    events = seen.events
    may_wait = np.isin(events["kind"], (Kind.COLLECTIVE, Kind.BARRIER, Kind.KEY))
    recent = cell.calls(seen.rank, events[may_wait & ~has_flag(events, Flag.BACKGROUND)][-_MOST_RECENT:])
    for call in reversed(recent):  # a `finally` may have made more calls since
        if call.state == State.FAILED and call.frame == line:
            return [call]
    return recent[-1:]


def lost_its_peer(seen: RankCell) -> bool:
    """Whether the rank's error is only the effect of something on another rank."""
    error = seen.error
    if error is None:
        return False
    return classify(error.message, raised_as=error.type).is_echo


def seconds_without_progress(seen: RankCell) -> float:
    """The time since the rank last completed any communication; infinite if it never has."""
    last = int(seen.events["end"][is_progress(seen.events)].max(initial=0))
    if not last:
        return math.inf
    return seen.seconds_since(last)
