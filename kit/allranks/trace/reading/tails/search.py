"""Search rings backwards for what their tails lack: an open call, or the last call in a group."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from allranks.trace.cell import Events, RankCell
from allranks.trace.masks import has_flag, is_meeting, is_open, is_progress
from allranks.trace.reading.tails.partial import PartialCell
from allranks.trace.records import RINGS, WAITING_KINDS, Flag, State

OpenCalls = frozenset[tuple[int, ...]]  # the kind, state and site of each

_DEEP_RING = RINGS[2]
_MOST_DEPTHS = 8
_MOST_GROUPS = 32
_SAMPLES = 16


class _Wanted(NamedTuple):
    """What a verdict may need to know of a rank."""

    groups: set[int]  # its last call in each
    open_calls: OpenCalls  # those of the ranks that end like it
    progress: bool  # when it last communicated, and the launch at the head of its devices' queue
    any_call: bool  # whether it is in some call, however long ago that began

    def absent_groups(self, seen: RankCell) -> set[int]:
        return self.groups.difference(seen.events["group"][is_meeting(seen.events)].tolist())

    def is_found(self, seen: RankCell, since: int) -> bool:
        """Whether nothing more is wanted, once all records from the time `since` on have been looked at."""
        if self.absent_groups(seen) or self.open_calls - open_calls(seen.events):
            return False
        if seen.ended:
            return True
        if self.progress and _progress_lies_before(seen.events, since):
            return False
        return not self.any_call or _is_in_a_call(seen.events)


def find_rare_groups(partial: PartialCell, example: int, groups_in_tails: set[int]) -> None:
    """Get the running hashes of the groups that no tail shows, if the example says that they are within reach."""
    reach = partial.budget.rare_groups // len(partial.ranks)
    for ring, excerpt in partial.excerpts[example].items():
        near = {group: depth for group, depth in excerpt.depths_of_last_calls().items() if depth <= reach}
        rare = (near.keys() & partial.last_positions.keys()) - groups_in_tails
        if not rare or len(near) > _MOST_GROUPS:
            continue
        _search_all(partial, ring, max(near[group] for group in rare))


def _search_all(partial: PartialCell, ring: str, depth: int) -> None:
    ranks = [rank for rank, excerpts in partial.excerpts.items() if ring in excerpts]
    for rank, _ in partial.for_ranks(lambda rank: partial.excerpts[rank][ring].search_to(depth), ranks):
        partial.update(rank)


def complete_tails(partial: PartialCell, alike: list[list[int]], groups_in_tails: set[int]) -> None:
    """Search each rank for what its tail lacks.

    `alike` lists the ranks that end alike. The first of each has been read whole, if the budget allowed.
    """
    uneven = {group for group in partial.last_positions if partial.slowest_position(group) is not None}
    groups, anyone_waits = groups_in_tails | uneven, False
    for seen in partial.ranks.values():
        calls = seen.events[is_open(seen.events)]
        if not anyone_waits:
            anyone_waits = bool(np.isin(calls["kind"], WAITING_KINDS).any())
        groups.update(calls["group"][is_meeting(calls)].tolist())
    groups_of: dict[int, set[int]] = defaultdict(set)
    for group in groups:
        for rank in partial.members(group):
            groups_of[rank].add(group)
    for ranks in alike:
        _complete_alike(partial, ranks, groups_of, anyone_waits)


def _complete_alike(
    partial: PartialCell, ranks: list[int], groups_of: Mapping[int, set[int]], anyone_waits: bool
) -> None:
    """Search ranks that end alike.

    To prove that a call was never made takes a whole ring. So a few samples prove it for all these ranks.
    """
    example = partial.ranks[ranks[0]].events
    expected, example_is_in_a_call = open_calls(example), _is_in_a_call(example)
    depths = {ring: excerpt.depths_of_open_calls() for ring, excerpt in partial.excerpts[ranks[0]].items()}
    unused: set[int] = set()
    for number, rank in enumerate(ranks):
        if expected - open_calls(partial.ranks[rank].events):
            _look_at(partial, rank, depths)
        if number < _SAMPLES:
            wanted = _Wanted(groups_of[rank], expected, progress=anyone_waits, any_call=anyone_waits)
        else:
            wanted = _Wanted(groups_of[rank] - unused, expected, progress=anyone_waits, any_call=False)
        is_complete = _search(partial, rank, wanted)
        seen = partial.ranks[rank]
        if is_complete:
            unused |= wanted.absent_groups(seen)
            partial.unused_groups[rank] = unused
        elif wanted.absent_groups(seen) or (example_is_in_a_call and not _is_in_a_call(seen.events)):
            partial.misleading.add(rank)
        else:
            partial.in_doubt.add(rank)


def _look_at(partial: PartialCell, rank: int, depths: Mapping[str, list[int]]) -> None:
    """Look for a rank's open calls where a rank that ends like it has its own."""
    for ring, excerpt in partial.excerpts[rank].items():
        for depth in depths.get(ring, [])[-_MOST_DEPTHS:]:
            excerpt.look_at(depth)
    partial.update(rank)


def _search(partial: PartialCell, rank: int, wanted: _Wanted) -> bool:
    """Go back until all that is wanted is found, or the rings end. Return whether the budget sufficed."""
    excerpts = [excerpt for ring, excerpt in partial.excerpts[rank].items() if ring != _DEEP_RING]
    while not all(excerpt.is_searched for excerpt in excerpts):
        if wanted.is_found(partial.ranks[rank], since=max(excerpt.searched_since for excerpt in excerpts)):
            return True
        if partial.search_left <= 0:
            return False
        for excerpt in excerpts:
            excerpt.search_further(wanted.absent_groups(partial.ranks[rank]))
        partial.update(rank)
    if wanted.absent_groups(partial.ranks[rank]):  # only a whole rank shows the diagnosis that it never made a call
        partial.read_whole([rank], reserve=0.25)
    return True


def open_calls(events: Events) -> OpenCalls:
    rows = np.flatnonzero(is_open(events))
    return frozenset(zip(*(events[name][rows].tolist() for name in ("kind", "state", "site"))))


def _is_in_a_call(events: Events) -> bool:
    """Whether the cell's thread, or a device, is in a call. A request that nobody waits for is none."""
    posted = (events["state"] == State.PENDING) & ~has_flag(events, Flag.LAUNCH)
    return bool((is_open(events) & ~posted & ~has_flag(events, Flag.BACKGROUND)).any())


def _progress_lies_before(events: Events, time: int) -> bool:
    """Whether the devices' queue may begin before this time, or the rank has not communicated after it."""
    launches = np.flatnonzero(has_flag(events, Flag.LAUNCH) & (events["start"] >= time))
    if len(launches) and events["state"][launches[0]] == State.PENDING:
        return True
    return bool(events["end"][is_progress(events)].max(initial=0) < time)
