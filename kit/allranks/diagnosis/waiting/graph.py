"""The wait-for graph: which waits can never end, which close a circle, and which ranks hold up the rest.

Waits for the same ranks share one set, and each pass visits a set once. That keeps the work linear in the ranks.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass

from allranks.diagnosis.faults import Fault
from allranks.diagnosis.grouping import group_by, only
from allranks.diagnosis.state.activity import seconds_without_progress
from allranks.diagnosis.waiting.circles import closed_circles, stuck_waits
from allranks.diagnosis.waiting.waits import Wait, Waits, calls_of, position_of
from allranks.trace.cell import Call
from allranks.trace.records import Flag, Kind, State


@dataclass(kw_only=True)
class Deadlock(Fault):
    """Waits that cannot end: their ranks wait for one another, or for the `others`, which have ended their cell."""

    waits: list[Wait]


@dataclass(kw_only=True)
class Stall(Fault):
    """A wait, followed through the ranks that wait in turn. The culprits are those at the end, who wait for nobody."""

    waits: list[Wait]  # the one that was followed comes first


class WaitGraph(Waits):
    """The waits of all ranks, and what follows from them together."""

    @functools.cached_property
    def live(self) -> list[Wait]:
        """The waits of living ranks, without background waits that may be answered in a later cell."""
        live = []
        for wait in self.all:
            seen = self.cell.ranks[wait.rank]
            outlives_the_cell = seen.ended and wait.background
            if not (seen.death or outlives_the_cell):
                live.append(wait)
        return live

    @functools.cached_property
    def by_rank(self) -> dict[int, list[Wait]]:
        """The `live` waits of each rank that has any, the longest first."""
        return group_by(self.live, lambda wait: wait.call.rank)

    @functools.cached_property
    def _by_awaited(self) -> dict[int, list[list[Wait]]]:
        """For each rank, the waits that it could end, in lists that wait for the same set."""
        awaited = defaultdict(list)
        for missing, waits in group_by(self.all, lambda wait: wait.missing).items():
            for rank in missing:
                awaited[rank].append(waits)
        return dict(awaited)

    @functools.cached_property
    def involved(self) -> set[int]:
        """The ranks that wait, or are waited for."""
        return self.by_rank.keys() | self._by_awaited.keys()

    def live_in(self, kind: int) -> list[Wait]:
        """The `live` waits in calls of one `Kind`."""
        return [wait for wait in self.live if wait.call.kind == kind]

    def waiting_for(self, ranks: Collection[int]) -> dict[int, Call]:
        """The calls in which other ranks wait for any of these."""
        calls = {}
        visited = set()
        for rank in ranks:
            for waits in self._by_awaited.get(rank, []):
                if id(waits) not in visited:
                    visited.add(id(waits))
                    calls.update(calls_of(reversed(waits)))
        return only(calls, sorted(calls.keys() - set(ranks)))

    def held_up_by(self, failed: Collection[int]) -> dict[int, Call]:
        """The calls of those that wait for the failed ranks, or are in a call that they entered together."""
        gone = set(failed)
        entered = {}
        for wait in reversed(self.all):
            if wait.missing or wait.rank in gone:
                continue
            if wait.call.kind == Kind.UNTRACED or not gone.isdisjoint(wait.call.group.members):
                entered[wait.rank] = wait.call
        return entered | self.waiting_for(failed)

    def waits_for_a_peer(self, rank: int) -> bool:
        return any(wait.missing for wait in self.by_rank.get(rank, []))

    # Deadlocks

    @functools.cached_property
    def releasable(self) -> list[Call]:
        """Held calls that might return early, where it is the guard's hold that closes a circle."""
        if self.cell.cut:
            return []
        waits = []
        for circle in self._circles(self._for_peers, hosts_blocked=False):
            kinds = {wait.call.kind for wait in circle}
            # In a circle with a compilation, it is that which gives way: see `lone_compilations`.
            if kinds != {Kind.COLLECTIVE} and Kind.COMPILE not in kinds:
                waits += circle
        # One that was let through and still waits needs those that are held at the same call, such as its neighbours.
        entered = {position_of(wait) for wait in waits if wait.call.flags & Flag.RELEASED}
        waits += [wait for wait in self.live if position_of(wait) in entered]
        held = calls_of(wait for wait in waits if wait.call.state == State.HELD)
        return [call for call in held.values() if call.flags & Flag.RELEASABLE]

    @functools.cached_property
    def deadlocks(self) -> list[Deadlock]:
        """Circles of waits: the certain ones, then those that something unseen could still end."""
        if self.releasable:
            return []
        found = []
        certain_waits = [wait for wait in self._for_peers if wait.certain]
        for circle in self._circles(certain_waits, hosts_blocked=False):
            found.append(self._deadlock(circle, certain=True))
        for circle in self._circles(self._for_peers, hosts_blocked=True):
            found.append(self._deadlock(circle, certain=False))
        return found

    @functools.cached_property
    def abandoned(self) -> list[Deadlock]:
        """Waits for ranks that have ended their cell, grouped by what they wait for."""
        waits = self.live + self._aborted()
        examples = {_prospects(wait): wait for wait in waits}
        hopeless = {key for key, wait in examples.items() if self._is_hopeless(wait)}
        groups = defaultdict(list)
        for wait in waits:
            if hopeless.issuperset(map(_prospects, self._alternatives(wait))):
                groups[wait.missing, wait.call.group_id, wait.call.kind, wait.certain].append(wait)
        found = []
        for group in groups.values():
            found.append(self._deadlock(group, certain=group[0].certain, others=sorted(group[0].missing)))
        return found

    @functools.cached_property
    def lone_compilations(self) -> list[Wait]:
        """Waits in a compilation for ranks that will not come to it, as far as the trace shows."""
        compiling = self.live_in(Kind.COMPILE)
        if not compiling:
            return []
        stuck = stuck_waits(self._for_peers, self.activities, hosts_blocked=True)
        return [wait for wait in compiling if wait in stuck or self._is_hopeless(wait)]

    @functools.cached_property
    def _for_peers(self) -> list[Wait]:
        return [wait for wait in self.live if wait.missing]

    def _circles(self, waits: list[Wait], *, hosts_blocked: bool) -> list[list[Wait]]:
        stuck = stuck_waits(waits, self.activities, hosts_blocked=hosts_blocked)
        return closed_circles(stuck, self.cell.size)

    def _aborted(self) -> list[Wait]:
        """The waits in which ranks died. MPI may abort a rank as soon as the peer that it waits for has finalized."""
        if not self.cell.recorded:
            return []
        return [wait for wait in self.all if self.cell.ranks[wait.rank].death and not wait.background]

    def _alternatives(self, wait: Wait) -> list[Wait]:
        """The waits of which one must end before this one's rank goes on."""
        if wait.call.flags & Flag.EITHER:
            return self.by_rank.get(wait.rank, [wait])
        return [wait]

    def _is_hopeless(self, wait: Wait) -> bool:
        finished = self.finished_among(wait.missing, wait.call)
        if not finished:
            return False
        return not wait.either or len(finished) == len(wait.missing)

    def _deadlock(self, waits: list[Wait], *, certain: bool, others: Sequence[int] = ()) -> Deadlock:
        oldest_last = sorted(waits, key=lambda wait: (wait.rank, -wait.call.start))
        deadlock = Deadlock(waits=waits, calls=calls_of(oldest_last), others=others)
        if not certain:
            deadlock.waited = self.longest_stall(waits)
        return deadlock

    # Stalls

    def stalled(self, wait: Wait) -> float:
        """For how much of a wait nobody that it depends on has communicated. Only that counts against a timeout."""
        quiet = math.inf
        if wait.call.kind == Kind.UNTRACED:  # it may depend on anyone
            if self._progress:
                quiet, _ = self._progress[0]
        elif wait.missing:
            quiet = self._quiet.get(wait.missing, math.inf)
        return min(wait.seconds, quiet)

    def longest_stall(self, waits: Iterable[Wait]) -> float:
        """The most that any of these waits has `stalled`; 0 if there are none."""
        return max(map(self.stalled, waits), default=0.0)

    @functools.cached_property
    def _progress(self) -> list[tuple[float, int]]:
        """The seconds since each remaining rank last communicated, and that rank. The latest comes first."""
        ranks = self.cell.ranks
        return sorted((seconds_without_progress(ranks[rank]), rank) for rank in ranks.keys() - self.gone)

    @functools.cached_property
    def _quiet(self) -> dict[frozenset[int], float]:
        """For each awaited set, the seconds since any rank that it leads to made progress."""
        quiet: dict[frozenset[int], float] = {}
        for seconds, start in self._progress:
            reached = [start]
            while reached:
                for waits in self._by_awaited.get(reached.pop(), []):
                    awaited = waits[0].missing
                    if awaited not in quiet:
                        quiet[awaited] = seconds
                        reached += [wait.rank for wait in waits]
        return quiet

    @functools.cached_property
    def stalls(self) -> list[Stall]:
        """The chains of waits, the longest first. No rank is in two of them."""
        if self.releasable:
            return []
        found = []
        visited: set[int] = set()
        for first in sorted(self.live, key=self._length, reverse=True):
            if first.rank not in visited:
                stall = self._follow(first, visited)
                stall.waited = self._length(first)
                found.append(stall)
        return found

    def holding_up(self, wait: Wait) -> tuple[int, ...]:
        """The ranks that a wait leads to, and that wait for nobody themselves."""
        return self._follow(wait, set()).culprits

    def _length(self, wait: Wait) -> float:
        if self.cell.cut == "interrupt":  # then a wait counts whole, whatever its peers were doing
            return wait.seconds
        return self.stalled(wait)

    def _follow(self, first: Wait, visited: set[int]) -> Stall:
        """Follow a wait through the ranks that are not yet `visited`, and add them to those."""
        waits = [first]
        ends = []
        followed: set[frozenset[int]] = set()
        visited.add(first.rank)
        for wait in waits:  # which grows meanwhile
            if wait.missing in followed:
                continue
            followed.add(wait.missing)
            for rank in wait.missing - visited:
                visited.add(rank)
                onward = [own for own in self.by_rank.get(rank, []) if own.missing and not own.background]
                waits += onward
                if not onward:
                    ends.append(rank)
        return Stall(waits=waits, culprits=tuple(sorted(ends)), others=[wait.rank for wait in waits])


def _prospects(wait: Wait) -> Hashable:
    """All that decides whether a wait is hopeless, so that one wait can stand for thousands."""
    return wait.missing, wait.either, wait.call.flags & Flag.LAUNCH
