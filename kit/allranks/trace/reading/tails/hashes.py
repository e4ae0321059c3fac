"""Follow running hashes that differ back to the position at which the ranks diverged.

One rank of each side is read whole, which shows the position. The record there is then fetched from all others.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from allranks.trace.cell import Events
from allranks.trace.masks import is_ordered
from allranks.trace.reading.tails.partial import PartialCell, usual_then_rarest

_COMPARED = ("seq", "chain", "signature", "element")
_MOST_SIDES = 8
_MOST_DIVERGENCES = 16
_MOST_OTHER_GROUPS = 8


class _Collective(NamedTuple):
    serial: int
    chain: int
    signature: int
    element: int


def find_divergences(partial: PartialCell) -> None:
    """Read where the ranks diverge: at a position where they differ, or right after that of the slowest."""
    divergences = []
    for group in list(partial.last_positions):
        _make_tails_overlap(partial, group)
        for position in (_trace_back(partial, group), partial.slowest_position(group)):
            if position is not None:
                divergences.append((group, position))
    _fetch_from_other_groups(partial, divergences[:_MOST_DIVERGENCES])


def _make_tails_overlap(partial: PartialCell, group: int) -> None:
    """Read all ranks where the slowest stands, and the fastest whole."""
    slowest, last = partial.slowest_position(group), partial.last_positions[group]
    if slowest is None:
        return
    known = set(last)
    partial.read_whole([max(sorted(last), key=last.__getitem__)], reserve=0.25)
    _fetch(partial, group, slowest)
    _fetch(partial, group, slowest + 1)
    # One fetched record would pass for a rank's last.
    partial.misleading.update(partial.with_unread(last.keys() - known))


def _trace_back(partial: PartialCell, group: int) -> int | None:
    """Return the first position at which the members are known to differ."""
    known, needed = None, []
    while True:
        position = _first_difference(partial, group)
        if not position or position == known:
            break
        known = position
        calls = _fetch(partial, group, position)
        sides = usual_then_rarest(calls, lambda call: call.chain)
        diverged_earlier = len(sides) > 1
        if not diverged_earlier:
            sides = usual_then_rarest(calls, lambda call: (call.signature, call.element))
        needed = [min(side, key=lambda rank: partial.ranks[rank].unread) for side in sides]  # one of each side
        partial.read_whole(needed[:_MOST_SIDES])
        if not diverged_earlier:
            needed = needed[:2]
    partial.in_doubt.update(partial.with_unread(needed))
    return known


def _fetch_from_other_groups(partial: PartialCell, divergences: list[tuple[int, int]]) -> None:
    """Read what the other groups of a mesh did at each position, by which the diagnosis breaks a tie in a group."""
    members = {group: partial.members(group) for group in partial.last_positions}
    for group, position in divergences:
        for other in itertools.islice(_siblings(members[group], members), _MOST_OTHER_GROUPS):
            if partial.last_positions[other].keys() >= members[other]:
                _fetch(partial, other, position)
                _fetch(partial, other, position + 1)


def _siblings(ours: frozenset[int], members: Mapping[int, frozenset[int]]) -> Iterator[int]:
    """Yield the groups that are as large as ours, and have none of its members."""
    for group, theirs in members.items():
        if len(theirs) == len(ours) and theirs.isdisjoint(ours):
            yield group


def _first_difference(partial: PartialCell, group: int) -> int | None:
    """The first position at which two of the records that were read differ."""
    distinct = {_compared_fields(partial.ranks[rank].events, group) for rank in partial.last_positions[group]}
    if len(distinct) < 2:
        return None
    calls = np.frombuffer(b"".join(distinct), np.uint64).reshape(-1, len(_COMPARED))
    positions, _, _, elements = calls.T
    in_order = calls[np.lexsort((elements, positions))]
    positions, chains, signatures, elements = in_order.T
    differs = (chains[1:] != chains[:-1]) | (signatures[1:] != signatures[:-1])
    differs |= (elements[1:] != elements[:-1]) & (elements[:-1] != 0)  # 0 matches any, and is sorted first
    found = positions[1:][differs & (positions[1:] == positions[:-1])]
    if not len(found):
        return None
    return int(found[0])


def _fetch(partial: PartialCell, group: int, position: int) -> dict[int, _Collective]:
    """Read each member's call at a position."""
    if not position:
        return {}
    last = partial.last_positions[group]
    calls: dict[int, _Collective] = {}
    lacking = []
    for rank in sorted(partial.members(group)):
        if rank not in partial.ranks or last.get(rank, position) < position:
            continue
        if call := _call_at(partial.ranks[rank].events, group, position):
            calls[rank] = call
        else:
            lacking.append(rank)
    guess = 0
    if calls:  # ranks mostly have it in the same place
        guess = calls[min(calls)].serial
    ring = _ring_of(partial, group)

    def find(rank: int) -> int | None:
        return partial.excerpts[rank][ring].find(group, position, guess)

    for batch in partial.in_batches([rank for rank in lacking if _may_have_call(partial, rank, ring, group)]):
        if partial.search_left <= 0:
            partial.in_doubt.update(batch)
            continue
        for rank, serial in list(partial.for_ranks(find, batch)):
            if serial:
                guess = serial
            partial.update(rank)
            if call := _call_at(partial.ranks[rank].events, group, position):
                calls[rank] = call
    return calls


def _may_have_call(partial: PartialCell, rank: int, ring: str, group: int) -> bool:
    """Whether a rank's unread records in a ring may hold a call of this group."""
    if not partial.ranks[rank].unread or ring not in partial.excerpts[rank]:
        return False
    return rank in partial.last_positions[group] or group not in partial.unused_groups.get(rank, ())


def _ring_of(partial: PartialCell, group: int) -> str:
    for rank in partial.last_positions[group]:
        for ring, excerpt in partial.excerpts[rank].items():
            if excerpt.holds(group):
                return ring
    return ""


def _compared_fields(events: Events, group: int) -> bytes:
    rows = np.flatnonzero(is_ordered(events) & (events["group"] == group))
    return np.stack([events[name][rows] for name in _COMPARED], axis=1).tobytes()


def _call_at(events: Events, group: int, position: int) -> _Collective | None:
    rows = np.flatnonzero((events["seq"] == position) & (events["group"] == group) & is_ordered(events))
    if not len(rows):
        return None
    values = [int(events[name][rows[0]]) for name in _Collective._fields]
    return _Collective(*values)
