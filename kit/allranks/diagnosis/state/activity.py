"""What one rank is in the middle of."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from allranks.runtimes.messages import classify
from allranks.trace.cell import Call, Cell, RankCell
from allranks.trace.entries import innermost_of_user
from allranks.trace.masks import is_progress
from allranks.trace.records import Flag, Kind, State

_MOST_OPEN = 512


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
        return [*self.host, *filter(None, [self.device]), *self.background]

    def add(self, call: Call) -> None:
        launched = bool(call.flags & Flag.LAUNCH) and call.state in (State.ENTERED, State.PENDING)
        if call.state == State.PENDING and not launched:
            self.posted.append(call)
        elif call.flags & Flag.BACKGROUND:
            if call.kind not in (Kind.TRACE, Kind.COMPILE, Kind.PROGRAM):
                self.background.append(call)
        elif call.kind in (Kind.TRACE, Kind.COMPILE):
            self.compiling = call
        elif launched or call.flags & Flag.IN_PROGRAM:
            self.inline |= launched and call.state == State.ENTERED
            if call.kind == Kind.PROGRAM:
                self.program = self.program or call
            else:
                self.device = self.device or call
        else:
            self.host.append(call)


def activity(cell: Cell, seen: RankCell) -> Activity:
    events, earlier = seen.events, seen.earlier
    rows = np.flatnonzero((events["state"] != State.DONE) & (events["state"] != State.FAILED))
    if len(rows) > 2 * _MOST_OPEN:
        rows = np.concatenate([rows[:_MOST_OPEN], rows[-_MOST_OPEN:]])
    now = Activity(inline=seen.returned is not None)
    for call in (cell.call(seen.rank, events[row]) for row in rows):
        if call.kind != Kind.MARK:
            now.add(call)
    for event in earlier[(earlier["kind"] == Kind.BARRIER) & (earlier["state"] == State.ENTERED)]:
        if event["flags"] & Flag.BACKGROUND:  # this cell may be waiting for that thread
            now.background.append(cell.call(seen.rank, event))
    if seen.error and lost_its_peer(seen) and not now.calls:
        # The call in which it gave up is still the place where it waited, though a `finally` may have made more.
        waits = np.isin(events["kind"], (Kind.COLLECTIVE, Kind.BARRIER, Kind.KEY))
        recent = [cell.call(seen.rank, e) for e in events[waits & (events["flags"] & Flag.BACKGROUND == 0)][-20:]]
        line = innermost_of_user(seen.error.frames)
        now.host = [call for call in recent if call.state == State.FAILED and call.frame == line][-1:] or recent[-1:]
    return now


def lost_its_peer(seen: RankCell) -> bool:
    """Whether the rank's error is only the effect of something on another rank."""
    error = seen.error
    if error is None:
        return False
    return classify(error.message, raised_as=error.type).is_echo


def seconds_without_progress(seen: RankCell) -> float:
    """Since the rank last completed any communication."""
    last = int(seen.events["end"][is_progress(seen.events)].max(initial=0))
    return seen.seconds_since(last) if last else float("inf")
