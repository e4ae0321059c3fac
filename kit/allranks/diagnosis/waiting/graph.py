"""The wait-for graph: which waits can never end, which close a circle, and which ranks hold up the rest.

Waits for the same ranks share one set, and each pass visits a set once. That keeps the work linear in the ranks.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from allranks.diagnosis.faults import Fault
from allranks.diagnosis.state.activity import seconds_without_progress
from allranks.diagnosis.waiting.waits import Wait, Waits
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


def _kinds(waits: list[Wait]) -> set[int]:
    return {wait.call.kind for wait in waits}


class WaitGraph(Waits):
    @functools.cached_property
    def live(self) -> list[Wait]:
        """Without the waits of the dead, and without background waits that may be answered in a later cell."""
        ranks = self.cell.ranks
        return [w for w in self.all if not ranks[w.rank].death and not (w.background and ranks[w.rank].ended)]

    @functools.cached_property
    def by_rank(self) -> dict[int, list[Wait]]:
        waits = defaultdict(list)
        for wait in self.live:
            waits[wait.rank].append(wait)
        return dict(waits)

    @functools.cached_property
    def _by_awaited(self) -> dict[int, list[list[Wait]]]:
        """For each rank, the waits that it could end, in lists that wait for the same set."""
        alike_waits, awaited = defaultdict(list), defaultdict(list)
        for wait in self.all:
            alike_waits[wait.missing].append(wait)
        for missing, waits in alike_waits.items():
            for rank in missing:
                awaited[rank].append(waits)
        return dict(awaited)

    @functools.cached_property
    def involved(self) -> set[int]:
        """The ranks that wait, or are waited for."""
        return self.by_rank.keys() | self._by_awaited.keys()

    def waiting_for(self, ranks: Collection[int]) -> dict[int, Call]:
        """The calls in which other ranks wait for any of these."""
        lists = {id(waits): waits for rank in ranks for waits in self._by_awaited.get(rank, [])}
        calls = {wait.rank: wait.call for waits in lists.values() for wait in reversed(waits)}
        return {rank: calls[rank] for rank in sorted(calls.keys() - set(ranks))}

    def waits_for_a_peer(self, rank: int) -> bool:
        return any(wait.missing for wait in self.by_rank.get(rank, []))

    # Deadlocks

    @functools.cached_property
    def releasable(self) -> list[Call]:
        """Held calls that might return early, where it is the guard's hold that closes a circle."""
        circles = [] if self.cell.cut else self._circles(certain=False, hosts_blocked=False)
        # In a circle with a compilation, it is that which gives way: see `lone_compilations`.
        mixed = [waits for waits in circles if _kinds(waits) != {Kind.COLLECTIVE} and Kind.COMPILE not in _kinds(waits)]
        calls = [wait.call for waits in mixed for wait in waits]
        # One that was let through and still waits needs those that are held at the same call, such as its neighbours.
        entered = {(call.group_id, call.seq) for call in calls if call.flags & Flag.RELEASED}
        peers = [w.call for w in self.live if (w.call.group_id, w.call.seq) in entered]
        held = {call.rank: call for call in [*calls, *peers] if call.state == State.HELD}
        return [call for call in held.values() if call.flags & Flag.RELEASABLE]

    @functools.cached_property
    def deadlocks(self) -> list[Deadlock]:
        """The certain ones, then those that something unseen could still end."""
        if self.releasable:
            return []
        found = []
        for certain in (True, False):
            found += [self._deadlock(waits, certain) for waits in self._circles(certain, hosts_blocked=not certain)]
        return found

    @functools.cached_property
    def abandoned(self) -> list[Deadlock]:
        """Waits for ranks that have ended their cell, grouped by what they wait for."""
        # MPI may abort a rank as soon as the peer that it waits for has finalized.
        aborted = [w for w in self.all if self.cell.recorded and self.cell.ranks[w.rank].death and not w.background]
        waits = self.live + aborted
        examples = {(w.missing, w.either, w.call.flags & Flag.LAUNCH): w for w in waits}
        hopeless = {key for key, wait in examples.items() if self._is_hopeless(wait)}
        groups = defaultdict(list)
        for wait in waits:
            alternatives = self.by_rank.get(wait.rank, [wait]) if wait.call.flags & Flag.EITHER else [wait]
            if all((w.missing, w.either, w.call.flags & Flag.LAUNCH) in hopeless for w in alternatives):
                groups[wait.missing, wait.call.group_id, wait.call.kind, wait.certain].append(wait)
        return [self._deadlock(waits, waits[0].certain, sorted(waits[0].missing)) for waits in groups.values()]

    @functools.cached_property
    def lone_compilations(self) -> list[Wait]:
        """Waits in a compilation for ranks that will not come to it, as far as the trace shows."""
        if Kind.COMPILE not in _kinds(self.live):
            return []
        stuck = self._stuck([wait for wait in self.live if wait.missing], hosts_blocked=True)
        compiling = (wait for wait in self.live if wait.call.kind == Kind.COMPILE)
        return [wait for wait in compiling if wait in stuck or self._is_hopeless(wait)]

    def _is_hopeless(self, wait: Wait) -> bool:
        finished = [self.has_finished(rank, wait.call) for rank in wait.missing]
        return any(finished) and (all(finished) or not wait.either)

    def _deadlock(self, waits: list[Wait], certain: bool, others: Sequence[int] = ()) -> Deadlock:
        calls = {wait.rank: wait.call for wait in sorted(waits, key=lambda wait: (wait.rank, -wait.call.start))}
        waited = None if certain else max(map(self.stalled, waits))
        return Deadlock(waits=waits, calls=calls, others=others, waited=waited)

    def _circles(self, certain: bool, *, hosts_blocked: bool) -> list[list[Wait]]:
        """The strongly connected components with no way out. Ranks that merely wait for one are left out."""
        stuck = self._stuck([w for w in self.live if w.missing and (w.certain or not certain)], hosts_blocked)
        if not stuck:
            return []
        from scipy.sparse import coo_array, csgraph  # slow to load, and rarely needed

        sets = {id(blockers): blockers for blockers in stuck.values()}
        nodes = {key: self.cell.size + index for index, key in enumerate(sets)}
        edges = [(wait.rank, nodes[id(blockers)]) for wait, blockers in stuck.items()]
        edges += [(nodes[key], rank) for key, blockers in sets.items() for rank in blockers]
        size = self.cell.size + len(nodes)
        matrix = coo_array(([1] * len(edges), tuple(zip(*edges))), shape=(size, size))
        component = csgraph.connected_components(matrix, connection="strong")[1].tolist()
        with_a_way_out = {component[a] for a, b in edges if component[a] != component[b]}
        circles = defaultdict(list)
        for wait in sorted(stuck, key=lambda wait: wait.rank):
            if component[wait.rank] not in with_a_way_out:
                circles[component[wait.rank]].append(wait)
        return list(circles.values())

    def _stuck(self, waits: list[Wait], hosts_blocked: bool) -> dict[Wait, set[int]]:
        """The waits that never end even if every rank that can go on does, each with the ranks that block it."""
        needs = {wait: (wait.missing, wait.either, wait.call is self.activities[wait.rank].device) for wait in waits}
        blockers = {need: set(need[0]) for need in set(needs.values())}
        waiters, awaited_in = defaultdict(list), defaultdict(list)
        for wait, need in needs.items():
            waiters[need].append(wait)
        for need, ranks in blockers.items():
            for rank in ranks:
                awaited_in[rank].append(need)
        unchecked = list(awaited_in)
        while unchecked:
            rank = unchecked.pop()
            stuck = [wait for wait in self.by_rank.get(rank, []) if wait in needs]
            answers_hosts, answers_devices = self._can_answer(rank, stuck, hosts_blocked)
            for need in awaited_in[rank]:
                _, either, on_device = need
                if need in waiters and (answers_devices if on_device else answers_hosts):
                    blockers[need].discard(rank)
                    if either or not blockers[need]:
                        for wait in waiters.pop(need):
                            del needs[wait]
                            unchecked.append(wait.rank)
        return {wait: blockers[need] for wait, need in needs.items()}

    def _can_answer(self, rank: int, stuck: list[Wait], hosts_blocked: bool) -> tuple[bool, bool]:
        """Whether a rank can still answer a peer's host, and a peer's device.

        With `hosts_blocked`, assume that a host waits for its device and its threads, which the trace cannot see.
        """
        if not stuck:
            return True, True
        now = self.activities[rank]
        device = all(wait.call is not now.device for wait in stuck)
        holding = [wait for wait in stuck if wait.call is not now.device and (hosts_blocked or not wait.background)]
        one_is_enough = holding and holding[0].call.flags & Flag.EITHER
        host = len(holding) < len(now.host) if one_is_enough else not holding
        if device and now.program:
            return True, True
        return host and (device or not (hosts_blocked or now.inline)), host and device

    # Stalls

    def stalled(self, wait: Wait) -> float:
        """For how much of a wait nobody that it depends on has communicated. Only that counts against a timeout."""
        if wait.call.kind == Kind.UNTRACED:  # it may depend on anyone
            return min(wait.seconds, self._progress[0][0] if self._progress else math.inf)
        return min(wait.seconds, self._quiet.get(wait.missing, math.inf)) if wait.missing else wait.seconds

    @functools.cached_property
    def _progress(self) -> list[tuple[float, int]]:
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
                    if waits[0].missing not in quiet:
                        quiet[waits[0].missing] = seconds
                        reached += [wait.rank for wait in waits]
        return quiet

    @functools.cached_property
    def stalls(self) -> list[Stall]:
        """The longest first. After Interrupt a wait counts whole, whatever its peers were doing."""
        if self.releasable:
            return []
        length = (lambda wait: wait.seconds) if self.cell.cut == "interrupt" else self.stalled
        found = []
        visited: set[int] = set()
        for first in sorted(self.live, key=length, reverse=True):
            if first.rank not in visited:
                found.append(self._follow(first, visited))
                found[-1].waited = length(first)
        return found

    def holding_up(self, wait: Wait) -> tuple[int, ...]:
        """The ranks that a wait leads to, and that wait for nobody themselves."""
        return self._follow(wait, set()).culprits

    def _follow(self, first: Wait, visited: set[int]) -> Stall:
        waits, roots = [first], []
        followed: set[frozenset[int]] = set()
        visited.add(first.rank)
        for wait in waits:
            if wait.missing in followed:
                continue
            followed.add(wait.missing)
            for rank in wait.missing - visited:
                visited.add(rank)
                onward = [own for own in self.by_rank.get(rank, []) if own.missing and not own.background]
                waits += onward
                if not onward:
                    roots.append(rank)
        return Stall(waits=waits, culprits=tuple(sorted(roots)), others=[wait.rank for wait in waits])
