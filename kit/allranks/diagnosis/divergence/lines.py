"""Which line to name for a call that some ranks lack. The call's own says little where it lies in a wrapper."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from allranks.diagnosis.forks import Place, shared_depth
from allranks.diagnosis.pairing.alignment import locate, place_of
from allranks.source.structure import LOOPS
from allranks.trace.cell import Call, Cell
from allranks.trace.entries.base import Frame
from allranks.trace.records import Kind, State
from allranks.trace.stacks import users_frames


def deciding_line(cell: Cell, call: Call, peer: int, other: Call | None = None) -> Frame | None:
    """The innermost line of the user's that `peer` never ran, or else the one at which the two ranks diverged.

    `other` is the call that the peer has made instead.
    """
    if not call.site.whole or peer not in cell.ranks:
        return call.frame
    stack, place = call.site.whole, place_of(cell, call.site)
    fork = len(stack) - 1 - _depth_of_divergence(cell, call, other)
    run_by_peer = set().union(*_places_of(cell, peer))
    for index, frame in enumerate(stack):
        if frame.user and (index >= fork or place[index] not in run_by_peer):
            return users_frames([frame])[0]
    return call.frame


def _depth_of_divergence(cell: Cell, call: Call, other: Call | None) -> int:
    """In how many of a call's outermost frames the ranks were still together."""
    place = place_of(cell, call.site)
    depth = 0
    if other:
        depth = shared_depth([place, place_of(cell, other.site)])
    previous = _last_together(cell, call)
    if previous is None:
        return depth
    previous_place = place_of(cell, previous.site)
    if previous_place != place:
        return max(depth, shared_depth([place, previous_place]))
    for index, frame in enumerate(call.site.whole):  # a loop has gone on for one side
        if locate(cell, frame).around(*LOOPS):
            return max(depth, len(place) - 1 - index)
    return len(place)


def _last_together(cell: Cell, call: Call) -> Call | None:
    """The rank's last collective before a call, or its last message from the same peer."""
    events = cell.ranks[call.rank].events
    together = events["kind"] == Kind.COLLECTIVE
    if call.is_message:
        together |= (events["kind"] == Kind.RECEIVE) & (events["peer"] == call.peer) & (events["state"] == State.DONE)
    rows = np.flatnonzero(together & (events["start"] < call.start))
    if not len(rows):
        return None
    return cell.call(call.rank, events[rows[-1]])


def _places_of(cell: Cell, rank: int) -> Iterable[Place]:
    for key in np.unique(cell.ranks[rank].events["site"]).tolist():
        yield place_of(cell, cell.tables.site(key))
