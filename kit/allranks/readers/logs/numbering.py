"""Number each rank's collectives from the start of the log, unless the ranks may begin at different calls.

A log does not number its calls, and a tail of one begins at another call on each rank. No offset is guessed: where
the lines speak against a common start, the calls are not compared at all.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from allranks.readers.logs.calls import CallHistory
from allranks.trace.logged import COLLECTIVES, LoggedCall

_Meetings = Mapping[int, Sequence[LoggedCall]]  # by position, the call of each rank that has reached it


def number_collectives(histories: Collection[CallHistory]) -> bool:
    """Give each collective its position, and return whether that means the same on all ranks.

    A call whose arguments are lost also gets those of its peers.
    """
    meetings: dict[int, list[LoggedCall]] = defaultdict(list)
    reached = []  # by each rank that has a collective
    for history in histories:
        position = history.forgotten
        for call in history.calls:
            if call.signature.name in COLLECTIVES:
                position += 1
                call.position = position
                meetings[position].append(call)
        if position > history.forgotten:
            reached.append(position)

    if len(reached) < 2:
        return True
    if any(history.cut for history in histories):
        return False
    for calls in meetings.values():
        _restore_lost_arguments(calls)

    if not any(_differ(calls) for calls in meetings.values()):
        return True
    if _outruns_a_rank(meetings, min(reached)):
        return False
    first = meetings[min(meetings)]
    if not _differ(first) or not any(call.succeeded for call in first):
        return True  # they began alike, or all hang or fail in the calls that differ
    if _one_begins_later(first, histories):
        return False
    return not _files_begin_apart(first, histories)


def _restore_lost_arguments(calls: Sequence[LoggedCall]) -> None:
    """Assume that a call whose first line is lost agrees with its peers."""
    known = {call.signature.name: call.signature for call in calls if call.signature.items is not None}
    for call in calls:
        if call.signature.items is None:
            call.signature = known.get(call.signature.name, call.signature)


def _differ(calls: Sequence[LoggedCall]) -> bool:
    return any(call.signature != calls[0].signature for call in calls)


def _outruns_a_rank(meetings: _Meetings, reached_by_all: int) -> bool:
    """Whether a rank has completed a synchronising call that another has not entered, which cannot be."""
    for position, calls in meetings.items():
        if position <= reached_by_all:
            continue
        for call in calls:
            if call.succeeded and call.signature.synchronises:
                return True
    return False


def _one_begins_later(first: Sequence[LoggedCall], histories: Collection[CallHistory]) -> bool:
    """Whether one rank completes as its first collective what another makes only later."""
    completed = {call.signature for call in first if call.succeeded}
    for history in histories:
        signatures = [call.signature for call in history.calls if call.position]
        if completed.intersection(signatures).difference(signatures[:1]):
            return True
    return False


def _files_begin_apart(first: Sequence[LoggedCall], histories: Collection[CallHistory]) -> bool:
    """Whether first collectives that differ are in separate files, and look like two moments of a healthy job."""
    if len({history.file for history in histories}) == 1:
        return False
    if all(call.succeeded for call in first):
        return True
    openings = [history for history in histories if history.calls and history.calls[0] in first]
    return 0 < len(openings) < len(first)
