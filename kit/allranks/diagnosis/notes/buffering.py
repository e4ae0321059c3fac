"""Find an exchange that ended only because MPI buffered a message, and that will hang once the message is larger.

The cell's calls are played through again under a stricter rule: a blocking send returns only when its receive has
begun. Whoever then cannot go on depends on buffering.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.pairing.messages import Record
from allranks.english import label
from allranks.trace.cell import Call, Cell, Events
from allranks.trace.entries.base import at_line
from allranks.trace.masks import has_flag
from allranks.trace.records import Flag, Kind, State

_MOST_CALLS = 100_000  # of all ranks together, from the cell's beginning


class _Moment(NamedTuple):
    """The beginning of a call, which announces it, or its end, which may have to wait for other beginnings."""

    time: int
    is_end: bool
    meeting: Hashable  # the same for a send and its receive, and for all calls of one collective
    size: int  # the number of calls that meet
    row: int


def buffered_sends(evidence: Evidence) -> Iterator[str]:
    if sends := _sends_that_need_a_buffer(evidence):
        call = sends[min(sends)]
        what = call.operation.name + at_line(call.frame)
        yield (
            f"{what} returned on {label(sends)} only because MPI buffered the message: its "
            "receiver waits for something else first. With larger messages this will hang. Post the receives first "
            "with Irecv, or use Sendrecv."
        )


def _sends_that_need_a_buffer(evidence: Evidence) -> dict[int, Call]:
    cell = evidence.cell
    blocking_sends = {key for key, operation in cell.tables.operations.items() if operation.name == "Send"}
    if not blocking_sends or not _can_be_replayed(cell):
        return {}
    most = max(16, _MOST_CALLS // cell.size)
    events = {rank: seen.events[:most] for rank, seen in cell.ranks.items()}
    if any(has_flag(own, Flag.BACKGROUND).any() for own in events.values()):
        return {}  # another thread may receive while this one sends
    meetings = _meetings(evidence, events)
    steps = {}
    for rank, own in events.items():
        steps[rank] = sorted(_steps(own, meetings[rank], blocking_sends), key=lambda step: (step.time, step.is_end))
    sends = {}
    for rank, step in _play(steps).items():
        call = cell.call(rank, events[rank][step.row])
        if call.kind == Kind.SEND:
            sends[rank] = call
    return sends


def _can_be_replayed(cell: Cell) -> bool:
    if not cell.source.shows_types:
        return False
    return all(seen.ended and not seen.overwritten for seen in cell.ranks.values())


def _meetings(evidence: Evidence, events: dict[int, Events]) -> dict[int, dict[int, tuple[Hashable, int]]]:
    """By rank and row: the meeting, and how many of its calls are among `events`."""
    keys: dict[Record, Hashable] = {}
    for send, receive in evidence.graph.messages.pairs():
        for rank, row in (send, receive):
            if row < len(events[rank]):
                keys[rank, row] = send
    for rank, own in events.items():
        for row in np.flatnonzero(own["kind"] == Kind.COLLECTIVE).tolist():
            keys[rank, row] = "collective", int(own["group"][row]), int(own["seq"][row])
    sizes = Counter(keys.values())
    found: dict[int, dict[int, tuple[Hashable, int]]] = defaultdict(dict)
    for (rank, row), key in keys.items():
        found[rank][row] = key, sizes[key]
    return found


def _steps(events: Events, meetings: dict[int, tuple[Hashable, int]], blocking_sends: set[int]) -> Iterator[_Moment]:
    # A receive that was only tested, or was one of several, does not hold its rank up.
    waits = (events["kind"] == Kind.RECEIVE) & ~has_flag(events, Flag.EITHER | Flag.TESTED)
    waits |= (events["kind"] == Kind.COLLECTIVE) & ~has_flag(events, Flag.RELEASABLE | Flag.TESTED)
    waits |= np.isin(events["operation"], np.array(list(blocking_sends), np.uint64))
    waits &= events["state"] == State.DONE
    starts, ends = events["start"].tolist(), events["end"].tolist()
    for row, (meeting, size) in meetings.items():
        yield _Moment(starts[row], False, meeting, size, row)
        if waits[row]:
            yield _Moment(max(starts[row], ends[row]), True, meeting, size, row)


def _play(steps: dict[int, list[_Moment]]) -> dict[int, _Moment]:
    """Play each rank's steps in order. Returns, for each rank that cannot go on, the step at which it waits."""
    reached = dict.fromkeys(steps, 0)
    begun: Counter[Hashable] = Counter()
    waiting: dict[Hashable, list[int]] = defaultdict(list)
    ready = list(steps)
    while ready:
        rank = ready.pop()
        while reached[rank] < len(steps[rank]):
            step = steps[rank][reached[rank]]
            if step.is_end and begun[step.meeting] < step.size:
                waiting[step.meeting].append(rank)
                break
            reached[rank] += 1
            if not step.is_end:
                begun[step.meeting] += 1
                if begun[step.meeting] == step.size:
                    ready += waiting.pop(step.meeting, [])
    return {rank: steps[rank][index] for rank, index in reached.items() if index < len(steps[rank])}
