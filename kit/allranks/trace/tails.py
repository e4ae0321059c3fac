"""Decide what to read of a trace that is too large to read whole.

Every ring's tail is read. The rest is read only where a verdict may rest on it:

1. Ranks that end alike are of one kind. One of each kind is read whole, since the diagnosis asks one rank of each
   side for its history.
2. So are both ends of the messages that are waited for, or whose counts differ.
3. Other rings are searched backwards for what their tails lack: an open call, or the last call in a group.
4. Where running hashes differ, one rank of each side is read whole. That shows the position at which they parted, and
   the record at that position is then fetched from all others.
5. A tie within a group is broken by the other groups of its mesh, so the same position is fetched from some of those.

Each step has a budget. Ranks that it leaves in doubt are named as a gap in the evidence.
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
from allranks.trace.entries import Group
from allranks.trace.excerpt import Excerpt
from allranks.trace.masks import is_meeting, is_open, is_ordered, is_progress
from allranks.trace.records import WAITING_KINDS, Flag, Kind, State
from allranks.trace.routes import Routes

T = TypeVar("T")

_DEEP_RING = records.RINGS[2]
_MOST_SIDES = 8
_MOST_DEPTHS = 8
_MOST_GROUPS = 32
_SAMPLES = 16
_COMPARED = ("seq", "chain", "signature", "element")


@dataclass(frozen=True)
class Budget:
    """In records, of 120 bytes each."""

    table_bytes: int = 256 << 20  # of more, those are passed over that seem to repeat another rank's
    whole: int = 9_000_000  # a trace up to this size is read whole
    tails: int = 1 << 21  # for all rings together
    shortest_tail: int = 32
    longest_tail: int = 4096
    ranks: int = 48 * records.CAPACITY  # for the ranks that are read whole
    sweep: int = 1 << 23  # looked at and dropped, for groups that are rarely used
    search: int = 1024 * records.CAPACITY  # looked at and dropped, in each of steps 3 and 4

    def tail_length(self, rings: int) -> int:
        return min(max(self.tails // max(rings, 1), self.shortest_tail), self.longest_tail)


class _Wanted(NamedTuple):
    """What a verdict may need to know of a rank."""

    groups: set[int]  # its last call in each
    open_calls: set[tuple[int, ...]]  # those that ranks of its kind are in
    progress: bool  # when it last communicated, and the launch at the head of its devices' queue
    any_call: bool  # whether it is in some call, however long ago that began

    def absent_groups(self, seen: RankCell) -> set[int]:
        return self.groups.difference(seen.events["group"][is_meeting(seen.events)].tolist())

    def is_in(self, seen: RankCell, since: int) -> bool:
        """All records from the time `since` on have been looked at."""
        if self.absent_groups(seen) or self.open_calls - _open_calls(seen.events):
            return False
        if seen.ended:
            return True
        if self.progress and _goes_further_back(seen.events, since):
            return False
        return not self.any_call or _is_busy(seen.events)


class Tails:
    """`rank_cell` gives a rank as far as its `excerpts` go, and `group` looks an id up in the tables."""

    def __init__(
        self,
        excerpts: Mapping[int, Mapping[str, Excerpt]],
        rank_cell: Callable[[int], RankCell],
        group: Callable[[int], Group | None],
        budget: Budget,
    ) -> None:
        self._excerpts, self._rank_cell, self._group, self._budget = excerpts, rank_cell, group, budget
        self.ranks: dict[int, RankCell] = {}
        self.misleading: set[int] = set()  # ranks that would seem to stand where they do not
        self._unsettled: set[int] = set()  # those of which more was needed than the budget allows
        self._last: dict[int, dict[int, int]] = defaultdict(dict)  # by group and rank: the last position that was read
        self._never: dict[int, set[int]] = {}  # by rank: the groups in which its kind has made no call
        self._complete: set[int] = set()  # the ranks of which every record of the cell is known
        self._room, self._search = budget.ranks, budget.search

    def read(self) -> None:
        if not self._excerpts:
            return
        for rank in self._excerpts:
            self._update(rank)
        recent = set(self._last)
        kinds = _usual_then_rarest(self.ranks, _ending)
        self._read_whole((kind[0] for kind in kinds), spare=0.6)
        rarest_first = [*kinds[1:], *kinds[:1]]
        self._read_ends_of_messages(itertools.chain(*rarest_first))
        self._sweep(kinds[0][0], recent)
        self._search = self._budget.search
        self._look_back(rarest_first, recent)
        self._search = self._budget.search
        partings = []
        for group in list(self._last):
            partings += [(group, self._trace_back(group)), (group, self._slowest(group))]
        self._ask_other_groups([(group, position) for group, position in partings if position is not None])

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
        return (note,)

    def gaps(self) -> tuple[str, ...]:
        if ranks := [rank for rank in self._unsettled | self.misleading if self.ranks[rank].unread]:
            return (f"Earlier records of {ranges.label(ranks)} were not read, and could change this verdict.",)
        return ()

    def _update(self, rank: int) -> None:
        seen = self.ranks[rank] = self._rank_cell(rank)
        rows = np.flatnonzero(is_ordered(seen.events))
        last = dict(zip(seen.events["group"][rows].tolist(), seen.events["seq"][rows].tolist()))
        for group, position in last.items():
            self._last[group][rank] = position
        if not seen.overwritten:
            self._complete.add(rank)

    def _read_whole(self, ranks: Iterable[int], spare: float = 0.0) -> None:
        """As many as fit, leaving a `spare` share of the budget to later steps."""
        for rank in ranks:
            excerpts = self._excerpts[rank].values()
            size = sum(excerpt.skipped for excerpt in excerpts)
            if 0 < size <= self._room - spare * self._budget.ranks:
                self._room -= size
                for excerpt in excerpts:
                    excerpt.read_whole()
                self._update(rank)

    def _members(self, group: int) -> frozenset[int]:
        known = self._group(group)
        return (known.members if known else frozenset()).union(self._last.get(group, ()))

    def _slowest(self, group: int) -> int | None:
        """The position of the member that is furthest behind, if any is."""
        last = self._last[group]
        position = min(last.values()) if (self._members(group) & self._complete) <= last.keys() else 0
        return position if position < max(last.values()) else None

    def _read_ends_of_messages(self, ranks: Iterable[int]) -> None:
        routes = Routes(self.ranks[rank] for rank in ranks)
        self._read_whole((rank for rank in routes.ends() if rank in self.ranks), spare=0.35)
        self._unsettled |= routes.uncounted() & self.ranks.keys()

    # What a tail lacks

    def _sweep(self, example: int, recent: set[int]) -> None:
        """Get the running hashes of the groups that no tail shows, if the example says that they are within reach."""
        reach = self._budget.sweep // len(self.ranks)
        for name, excerpt in self._excerpts[example].items():
            depths = excerpt.depths_of_last_calls()
            near = {group: depth for group, depth in depths.items() if depth <= reach}
            rare = [depth for group, depth in near.items() if group not in recent and group in self._last]
            if rare and len(near) <= _MOST_GROUPS:
                for rank, excerpts in self._excerpts.items():
                    if name in excerpts:
                        excerpts[name].sweep(max(rare))
                        self._spend(rank)

    def _look_back(self, kinds: list[list[int]], recent: set[int]) -> None:
        """`recent` are the groups that have a collective in some tail."""
        anyone_waits = False
        groups = recent | {group for group in self._last if self._slowest(group) is not None}
        for seen in self.ranks.values():
            open_calls = seen.events[is_open(seen.events)]
            anyone_waits = anyone_waits or bool(np.isin(open_calls["kind"], WAITING_KINDS).any())
            groups.update(open_calls["group"][is_meeting(open_calls)].tolist())
        groups_of: dict[int, set[int]] = defaultdict(set)
        for group in groups:
            for rank in self._members(group):
                groups_of[rank].add(group)
        for kind in kinds:
            self._look_back_in_kind(kind, groups_of, anyone_waits)

    def _look_back_in_kind(self, kind: list[int], groups_of: Mapping[int, set[int]], anyone_waits: bool) -> None:
        """To prove that a call was never made takes a whole ring. So a few samples prove it for their kind."""
        example = self.ranks[kind[0]].events
        expected = _open_calls(example)
        depths = {name: each.depths_of_open_calls() for name, each in self._excerpts[kind[0]].items()}
        never: set[int] = set()
        for number, rank in enumerate(kind):
            if expected - _open_calls(self.ranks[rank].events):
                self._look_at(rank, depths)
            if number < _SAMPLES:
                wanted = _Wanted(groups_of[rank], expected, progress=anyone_waits, any_call=anyone_waits)
            else:
                wanted = _Wanted(groups_of[rank] - never, expected, progress=anyone_waits, any_call=False)
            is_settled = self._settle(rank, wanted)
            seen = self.ranks[rank]
            if is_settled:
                never |= wanted.absent_groups(seen)
                self._never[rank] = never
            elif wanted.absent_groups(seen) or (_is_busy(example) and not _is_busy(seen.events)):
                self.misleading.add(rank)
            else:
                self._unsettled.add(rank)

    def _look_at(self, rank: int, depths: Mapping[str, list[int]]) -> None:
        """Ranks of one kind mostly have their open calls in the same places."""
        for name, excerpt in self._excerpts[rank].items():
            for depth in depths.get(name, [])[-_MOST_DEPTHS:]:
                excerpt.look_at(depth)
        self._update(rank)

    def _settle(self, rank: int, wanted: _Wanted) -> bool:
        """Search backwards until nothing that is wanted is in doubt. Returns whether the budget sufficed."""
        excerpts = [each for name, each in self._excerpts[rank].items() if name != _DEEP_RING]
        while not all(excerpt.is_searched for excerpt in excerpts):
            if wanted.is_in(self.ranks[rank], since=max(excerpt.searched_since for excerpt in excerpts)):
                return True
            if self._search <= 0:
                return False
            for excerpt in excerpts:
                excerpt.look_back(wanted.absent_groups(self.ranks[rank]))
            self._spend(rank)
        if wanted.absent_groups(self.ranks[rank]):  # only a whole rank shows the diagnosis that it never made a call
            self._read_whole([rank], spare=0.25)
        return True

    def _spend(self, rank: int) -> None:
        self._search -= sum(excerpt.take_cost() for excerpt in self._excerpts[rank].values())
        self._update(rank)

    # Where running hashes differ

    def _meet_the_slowest(self, group: int) -> None:
        """Tails need not overlap, so read all ranks where the slowest stands, and the fastest whole."""
        slowest, last = self._slowest(group), self._last[group]
        if slowest is not None:
            known = set(last)
            self._read_whole([max(sorted(last), key=last.__getitem__)], spare=0.25)
            self._fetch(group, slowest)
            self._fetch(group, slowest + 1)
            # One fetched record would pass for a rank's last.
            self.misleading.update(rank for rank in last.keys() - known if self.ranks[rank].unread)

    def _trace_back(self, group: int) -> int | None:
        """Return the first position at which the members are known to differ."""
        self._meet_the_slowest(group)
        known, needed = None, []
        while (position := self._first_difference(group)) and position != known:
            known = position
            calls = self._fetch(group, position)
            sides = _usual_then_rarest(calls, lambda call: call.chain)
            parted_earlier = len(sides) > 1
            if not parted_earlier:
                sides = _usual_then_rarest(calls, lambda call: (call.signature, call.element))
            examples = [min(side, key=lambda rank: self.ranks[rank].unread) for side in sides]
            self._read_whole(examples[:_MOST_SIDES])
            needed = examples if parted_earlier else examples[:2]
        self._unsettled.update(needed)  # this counts only for those that were not read whole
        return known

    def _ask_other_groups(self, partings: list[tuple[int, int]]) -> None:
        """Ranks part at a position where they differ, or right after the one at which the slowest stands."""
        members = {group: self._members(group) for group in self._last}
        for group, position in partings[: 2 * _MOST_SIDES]:
            ours = members[group]
            others = (
                other for other, theirs in members.items() if len(theirs) == len(ours) and theirs.isdisjoint(ours)
            )
            for other in itertools.islice(others, _MOST_SIDES):
                if self._last[other].keys() >= members[other]:
                    self._fetch(other, position)
                    self._fetch(other, position + 1)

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

    def _fetch(self, group: int, position: int) -> dict[int, _Found]:
        """Read each member's call at a position."""
        if not position:
            return {}
        last = self._last[group]
        traced = (rank for rank in self._members(group) if rank in self.ranks)
        members = sorted(rank for rank in traced if last.get(rank, position) >= position)
        calls = {rank: _call_at(self.ranks[rank].events, group, position) for rank in members}
        guess = next((call.serial for call in calls.values() if call), 0)
        rings = (name for rank in last for name, each in self._excerpts[rank].items() if each.holds(group))
        ring = next(rings, "")
        for rank in members:
            if calls[rank] or not self.ranks[rank].unread or ring not in self._excerpts[rank]:
                continue
            if rank not in last and group in self._never.get(rank, ()):
                continue
            if self._search <= 0:
                self._unsettled.add(rank)
                continue
            guess = self._excerpts[rank][ring].find(group, position, guess) or guess
            self._spend(rank)
            calls[rank] = _call_at(self.ranks[rank].events, group, position)
        return {rank: call for rank, call in calls.items() if call}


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


def _goes_further_back(events: Events, since: int) -> bool:
    """Whether the devices' queue begins before the time `since`, or the rank has not communicated after it."""
    launches = np.flatnonzero((events["flags"] & Flag.LAUNCH > 0) & (events["start"] >= since))
    if len(launches) and events["state"][launches[0]] == State.PENDING:
        return True
    return bool(events["end"][is_progress(events)].max(initial=0) < since)


def _columns(events: Events, group: int) -> np.ndarray:
    rows = np.flatnonzero(is_ordered(events) & (events["group"] == group))
    return np.stack([events[name][rows] for name in _COMPARED], axis=1)


class _Found(NamedTuple):
    serial: int
    chain: int
    signature: int
    element: int


def _call_at(events: Events, group: int, position: int) -> _Found | None:
    for row in np.flatnonzero((events["seq"] == position) & (events["group"] == group) & is_ordered(events)):
        return _Found(*(int(events[name][row]) for name in _Found._fields))
    return None
