"""Decide what to read of a trace that is too large to read whole.

Every ring's tail is read. The rest is read only where a verdict may rest on it:

1. One rank of each kind is read whole, since the diagnosis asks one rank of each side for its history.
2. So are both ends of the messages that are waited for, or whose counts differ.
3. Other rings are searched backwards for what their tails lack: an open call, or the last call in a group.
4. Where running hashes differ, one rank of each side is read whole. That shows the position at which they parted, and
   the record at that position is then fetched from all others.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from allranks.trace import ranges, records
from allranks.trace.cell import Events, RankCell
from allranks.trace.entries import Tables
from allranks.trace.excerpt import Excerpt, is_meeting, is_open, is_ordered, is_progress
from allranks.trace.records import WAITING_KINDS, Flag, Kind, State

T = TypeVar("T")

_DEEP_RING = records.RINGS[2]
_MOST_SIDES = 8
_MOST_DEPTHS = 8
_COMPARED = ("seq", "chain", "signature", "element")


@dataclass(frozen=True)
class Budget:
    """In records, of 120 bytes each."""

    whole: int = 9_000_000  # a trace up to this size is read whole
    tails: int = 1 << 21  # for all rings together
    shortest_tail: int = 32
    longest_tail: int = 4096
    ranks: int = 48 * records.CAPACITY  # for the ranks that are read whole
    search: int = 1024 * records.CAPACITY  # looked at and dropped, in each of steps 3 and 4

    def tail_length(self, rings: int) -> int:
        return min(max(self.tails // max(rings, 1), self.shortest_tail), self.longest_tail)


class Tails:
    """Reads when it is created. `rank_cell` gives a rank as far as its `excerpts` go."""

    def __init__(
        self,
        excerpts: Mapping[int, Mapping[str, Excerpt]],
        rank_cell: Callable[[int], RankCell],
        tables: Tables,
        budget: Budget,
    ) -> None:
        self._excerpts, self._rank_cell, self._tables = excerpts, rank_cell, tables
        self.ranks: dict[int, RankCell] = {}
        self.unknown: set[int] = set()  # ranks of which what was read would mislead as to how far they got
        self._unsettled: set[int] = set()  # those of which more was needed than the budget allows
        self._last: dict[int, dict[int, int]] = defaultdict(dict)  # by group and rank: the last position that was read
        self._complete: set[int] = set()  # the ranks of which every record of the cell is known
        self._room, self._search = budget.ranks, budget.search
        self._spare = budget.ranks // 4  # kept for the last step
        for rank in excerpts:
            self._update(rank)

        recent = set(self._last)
        kinds = _usual_then_rarest(self.ranks, _ending)
        self._read_whole((kind[0] for kind in kinds), spare=2 * self._spare)
        rarest_first = [*kinds[1:], *kinds[:1]]
        self._read_whole(self._ends_of_messages(rarest_first), self._spare)
        self._look_back(rarest_first, recent)
        self._search = budget.search
        for group in list(self._last):
            self._meet_the_slowest(group)
            self._trace_back(group)

    def notes(self) -> tuple[str, ...]:
        unread = sum(seen.unread for seen in self.ranks.values())
        if not unread:
            return ()
        read = sum(len(seen.events) for seen in self.ranks.values())
        note = (
            f"The trace is large, so {read:,} of its {read + unread:,} records were read: the last of each rank, and "
            "earlier ones where ranks differ. Of the rest, running hashes cover the collectives of groups that are "
            "still in use, but not their element types, lines or times, nor any messages."
        )
        if unsettled := [rank for rank in self._unsettled if self.ranks[rank].unread]:
            return note, f"Earlier records of {ranges.label(unsettled)} were not read, and could change this verdict."
        return (note,)

    def _update(self, rank: int) -> None:
        seen = self.ranks[rank] = self._rank_cell(rank)
        rows = np.flatnonzero(is_ordered(seen.events))
        for group, position in dict(
            zip(seen.events["group"][rows].tolist(), seen.events["seq"][rows].tolist())
        ).items():
            self._last[group][rank] = position
        if not seen.overwritten:
            self._complete.add(rank)

    def _read_whole(self, ranks: Iterable[int], spare: int = 0) -> None:
        """As many as fit, leaving `spare` records of room for later steps."""
        for rank in ranks:
            excerpts = self._excerpts[rank].values()
            size = sum(excerpt.skipped for excerpt in excerpts)
            if 0 < size <= self._room - spare:
                self._room -= size
                for excerpt in excerpts:
                    excerpt.read_whole()
                self._update(rank)

    def _members(self, group: int) -> frozenset[int]:
        known = self._tables.groups.get(group)
        return known.members if known else frozenset(self._last.get(group, ()))

    def _slowest(self, group: int) -> int | None:
        """The position of the member that is furthest behind, if any is."""
        last = self._last[group]
        position = min(last.values()) if (self._members(group) & self._complete) <= last.keys() else 0
        return position if position < max(last.values()) else None

    # Messages

    def _ends_of_messages(self, kinds: list[list[int]]) -> list[int]:
        """First for calls that have not succeeded, then for counts that differ, then for one rank as a sample."""
        waiting: list[int] = []
        counts: dict[int, dict[tuple[int, int, int], int]] = {Kind.SEND: {}, Kind.RECEIVE: {}}
        for rank in itertools.chain(*kinds):
            events = self.ranks[rank].events
            rows = np.flatnonzero((events["kind"] == Kind.SEND) | (events["kind"] == Kind.RECEIVE))
            columns = (events[name][rows].tolist() for name in ("kind", "state", "flags", "group", "peer", "seq"))
            for kind, state, flags, group, peer, number in zip(*columns):
                if state != State.DONE:
                    waiting += [rank, peer]
                elif not flags & Flag.PEEK:
                    route = (group, rank, peer) if kind == Kind.SEND else (group, peer, rank)
                    counts[kind][route] = max(number, counts[kind].get(route, 0))
        sent, received = counts[Kind.SEND], counts[Kind.RECEIVE]
        unequal = [route for route in sent if sent[route] > received.get(route, 0)]
        unequal.sort(key=lambda route: route not in received)  # its last receive may merely lie before the tail
        sample = [route for route in received if route[2] == kinds[-1][0]][:_MOST_SIDES]
        ends = [*waiting, *(rank for route in (*unequal, *sample) for rank in route[1:])]
        return [rank for rank in dict.fromkeys(ends) if rank in self.ranks]

    # What a tail lacks

    def _look_back(self, kinds: list[list[int]], recent: set[int]) -> None:
        """`recent` are the groups that have a collective in some tail."""
        anyone_waits = False
        groups = recent | {group for group in self._last if self._slowest(group) is not None}
        for seen in self.ranks.values():
            open_calls = seen.events[is_open(seen.events)]
            anyone_waits = anyone_waits or bool(np.isin(open_calls["kind"], WAITING_KINDS).any())
            groups.update(open_calls["group"][is_meeting(open_calls)].tolist())
        groups_of = defaultdict(set)
        for group in groups:
            for rank in self._members(group):
                groups_of[rank].add(group)

        for kind in kinds:
            example = self.ranks[kind[0]].events
            expected = _open_calls(example)
            depths = {name: each.depths_of_open_calls() for name, each in self._excerpts[kind[0]].items()}
            for rank in kind:
                if expected - _open_calls(self.ranks[rank].events):
                    self._look_at(rank, depths)
                if not self._settle(rank, groups_of[rank], expected, anyone_waits):
                    self._unsettled.add(rank)
                    if _is_busy(example) and not _is_busy(self.ranks[rank].events):
                        self.unknown.add(rank)

    def _look_at(self, rank: int, depths: Mapping[str, list[int]]) -> None:
        """Ranks of one kind mostly have their open calls in the same places."""
        for name, excerpt in self._excerpts[rank].items():
            for depth in depths.get(name, [])[-_MOST_DEPTHS:]:
                excerpt.look_at(depth)
        self._update(rank)

    def _settle(self, rank: int, groups: set[int], expected: set[tuple[int, ...]], anyone_waits: bool) -> bool:
        """Search backwards until nothing is in doubt. Returns whether the budget sufficed."""
        excerpts = [each for name, each in self._excerpts[rank].items() if name != _DEEP_RING]
        while True:
            seen = self.ranks[rank]
            absent = groups.difference(seen.events["group"][is_meeting(seen.events)].tolist())
            if all(excerpt.is_searched for excerpt in excerpts):
                if absent:  # only a whole rank shows the diagnosis that it never made a call
                    self._read_whole([rank], self._spare)
                return True
            since = max(excerpt.searched_since for excerpt in excerpts)
            if not (absent or expected - _open_calls(seen.events) or (anyone_waits and _is_unexplained(seen, since))):
                return True
            if self._search <= 0:
                return False
            for excerpt in excerpts:
                excerpt.look_back(absent)
            self._spend(rank)

    def _spend(self, rank: int) -> None:
        self._search -= sum(excerpt.take_cost() for excerpt in self._excerpts[rank].values())
        self._update(rank)

    # Where running hashes differ

    def _meet_the_slowest(self, group: int) -> None:
        """Tails need not overlap, so read all ranks where the slowest stands, and the fastest whole."""
        slowest, last = self._slowest(group), self._last[group]
        if slowest is not None:
            known = set(last)
            self._read_whole([max(sorted(last), key=last.__getitem__)], self._spare)
            for position in filter(None, (slowest, slowest + 1)):
                self._fetch(group, position)
            # One fetched record would pass for a rank's last.
            self.unknown.update(rank for rank in last.keys() - known if self.ranks[rank].unread)

    def _trace_back(self, group: int) -> None:
        known = None
        while (position := self._first_difference(group)) and position != known:
            known = position
            sides = _usual_then_rarest(self._fetch(group, position), lambda call: call)
            examples = [side[0] for side in sides[:_MOST_SIDES]]
            self._read_whole(examples)
            self._unsettled.update(examples[:2])  # this counts only for those that found no room

    def _first_difference(self, group: int) -> int | None:
        """The first position at which two of the records that were read differ."""
        distinct = {_columns(self.ranks[rank].events, group).tobytes() for rank in self._last[group]}
        if len(distinct) < 2:
            return None
        calls = np.frombuffer(b"".join(distinct), np.uint64).reshape(-1, len(_COMPARED))
        positions, chains, signatures, elements = calls[np.lexsort((calls[:, 3], calls[:, 0]))].T
        differs = (chains[1:] != chains[:-1]) | (signatures[1:] != signatures[:-1])
        differs |= (elements[1:] != elements[:-1]) & (elements[:-1] != 0)  # 0 matches any, and is sorted first
        found = positions[1:][differs & (positions[1:] == positions[:-1])]
        return int(found[0]) if len(found) else None

    def _fetch(self, group: int, position: int) -> dict[int, tuple[int, ...]]:
        """Read each member's call at a position, and return what is compared of it."""
        last = self._last[group]
        members = sorted(
            rank for rank in self.ranks.keys() & self._members(group) if last.get(rank, position) >= position
        )
        calls = {rank: _call_at(self.ranks[rank].events, group, position) for rank in members}
        guess = next((call.serial for call in calls.values() if call), 0)
        ring = next(name for name, each in self._excerpts[next(iter(last))].items() if each.holds(group))
        for rank in members:
            if calls[rank] or not self.ranks[rank].unread or ring not in self._excerpts[rank]:
                continue
            if self._search <= 0:
                self._unsettled.add(rank)
                continue
            guess = self._excerpts[rank][ring].find(group, position, guess) or guess
            self._spend(rank)
            calls[rank] = _call_at(self.ranks[rank].events, group, position)
        return {rank: call.compared for rank, call in calls.items() if call}


def _usual_then_rarest(values: Mapping[int, T], key: Callable[[T], Hashable]) -> list[list[int]]:
    groups = ranges.alike(values, key)
    usual = max(groups, key=len, default=None)
    return sorted(groups, key=lambda ranks: (ranks is not usual, len(ranks)))


def _ending(seen: RankCell) -> Hashable:
    """What ranks of one kind have in common: their fate, their open calls, and their last calls."""
    error = seen.error.type if seen.error else ""
    fate = bool(seen.death), bool(seen.condition), error, seen.stopped, seen.ended, seen.torn
    events = seen.events
    ordered = np.flatnonzero(is_ordered(events))[-8:]
    collectives = b"".join(events[name][ordered].tobytes() for name in ("seq", "signature", "element", "site"))
    last_site = events["site"][events["kind"] != Kind.MARK][-1:].tobytes()
    return fate, frozenset(_open_calls(events)), collectives, last_site


def _open_calls(events: Events) -> set[tuple[int, ...]]:
    rows = np.flatnonzero(is_open(events))
    return set(zip(*(events[name][rows].tolist() for name in ("kind", "state", "site"))))


def _is_busy(events: Events) -> bool:
    """Whether the cell's thread, or a device, is in a call. A request that nobody waits for is none."""
    posted = (events["state"] == State.PENDING) & (events["flags"] & Flag.LAUNCH == 0)
    return bool((is_open(events) & ~posted & (events["flags"] & Flag.BACKGROUND == 0)).any())


def _is_unexplained(seen: RankCell, since: int) -> bool:
    """Whether the records from `since` on leave open what a rank is in, or when it last communicated."""
    events = seen.events
    if seen.ended:
        return False
    launches = np.flatnonzero((events["flags"] & Flag.LAUNCH > 0) & (events["start"] >= since))
    queue_goes_further = len(launches) and events["state"][launches[0]] == State.PENDING
    return bool(queue_goes_further or not _is_busy(events) or events["end"][is_progress(events)].max(initial=0) < since)


def _columns(events: Events, group: int) -> np.ndarray:
    rows = np.flatnonzero(is_ordered(events) & (events["group"] == group))
    return np.stack([events[name][rows] for name in _COMPARED], axis=1)


class _Found(NamedTuple):
    serial: int
    compared: tuple[int, ...]


def _call_at(events: Events, group: int, position: int) -> _Found | None:
    for row in np.flatnonzero((events["seq"] == position) & (events["group"] == group) & is_ordered(events)):
        return _Found(int(events["serial"][row]), tuple(int(events[name][row]) for name in _COMPARED))
    return None
