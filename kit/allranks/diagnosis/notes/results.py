"""Find calls that return their result, where the program goes on as if they had worked in place."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import MOST_NOTES
from allranks.diagnosis.grouping import first_value
from allranks.diagnosis.pairing.alignment import locate
from allranks.english import label
from allranks.runtimes.calls import MayLeave, who_may_leave
from allranks.source.results import taken_for_result
from allranks.trace.cell import Call, Cell
from allranks.trace.entries.base import Frame
from allranks.trace.masks import first_of_each, has_flag
from allranks.trace.records import Flag, Kind, State


def discarded_results(evidence: Evidence) -> Iterator[str]:
    return itertools.islice(_notes(evidence.cell), MOST_NOTES)


def _notes(cell: Cell) -> Iterator[str]:
    for frame, calls in _calls_that_return(cell).items():
        call = first_value(calls)
        function = call.operation.name.lower()
        name = taken_for_result(locate(cell, frame), function, index=1 if function == "sendrecv" else 0)
        if not name:
            continue
        receivers = _receivers(call, calls)
        if receivers and receivers <= calls.keys():  # else these ranks only take part, for those that use it
            yield (
                f"The result of {function} at {frame} is discarded on {label(receivers)}, and later lines read "
                f"{name}. This call does not work in place, so {name} still holds what it held before. If those "
                "lines need the result, assign it."
            )


def _calls_that_return(cell: Cell) -> dict[Frame, dict[int, Call]]:
    """By line and rank, the first call of mpi4jax, or collective on Python objects, that the user made directly."""
    on_objects = [key for key, operation in cell.tables.operations.items() if operation.name.islower()]
    found: dict[Frame, dict[int, Call]] = defaultdict(dict)
    for rank, seen in cell.ranks.items():
        events = seen.events
        is_collective = (events["kind"] == Kind.COLLECTIVE) & ~has_flag(events, Flag.LAUNCH)
        returns = (is_collective | (events["kind"] == Kind.RECEIVE)) & has_flag(events, Flag.IN_PROGRAM)
        returns |= is_collective & np.isin(events["operation"], np.array(on_objects, np.uint64))
        returned = events[returns & (events["state"] == State.DONE)]
        for call in cell.calls(rank, first_of_each(returned, "site")):
            if call.frame and call.site.stack[0].user:
                found[call.frame].setdefault(rank, call)
    return found


def _receivers(call: Call, calls: dict[int, Call]) -> set[int]:
    """The ranks to which a call gives something that they did not have."""
    if call.is_message:
        return set(calls)
    may_leave = who_may_leave(call.operation.name)
    if may_leave is MayLeave.OTHERS:
        return {call.peer}
    if may_leave is MayLeave.ROOT:
        return set(call.group.members - {call.peer})
    return set(call.group.members)
