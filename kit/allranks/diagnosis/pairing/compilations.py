"""Compilations of programs that span ranks. On GPUs they wait for each other, in any order and across cells."""

from __future__ import annotations

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping

import numpy as np

from allranks.diagnosis.grouping import differ, first_value
from allranks.diagnosis.pairing.alignment import users_place_of
from allranks.trace.cell import Call, Cell, Events
from allranks.trace.masks import has_flag, is_joint_compilation
from allranks.trace.packing import unpack
from allranks.trace.records import Flag
from allranks.trace.tables import bare_name


class Compilations:
    """Who has compiled which program, going by its fingerprint."""

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self.missing = functools.cache(self._missing)
        self._is_unshared = functools.cache(self._lacks_a_member)

    @functools.cached_property
    def _ranks_by_program(self) -> dict[tuple[int, bool], set[int]]:
        """The ranks that have each program, by its signature and by whether it came from the persistent cache."""
        found: dict[tuple[int, bool], set[int]] = {}
        for rank, seen in self._cell.ranks.items():
            for events in (joint_compilations(seen.earlier), joint_compilations(seen.events)):
                are_cached = has_flag(events, Flag.CACHED)
                for key in zip(events["signature"].tolist(), are_cached.tolist()):
                    found.setdefault(key, set()).add(rank)
        return found

    def compiled(self, call: Call) -> set[int]:
        """The ranks that gave this program to XLA."""
        return self._ranks_by_program.get((call.signature, False), set())

    def cached(self, call: Call) -> set[int]:
        """The ranks that took this program from the persistent cache, and so never gave XLA their share."""
        return self._ranks_by_program.get((call.signature, True), set()) - self.compiled(call)

    def is_from_the_cache(self, launch: Call) -> bool:
        """Whether the rank's latest compilation of that name was answered by the persistent cache."""
        seen = self._cell.ranks[launch.rank]
        before = seen.events[seen.events["start"] < launch.start]
        for event in reversed([*joint_compilations(seen.earlier), *joint_compilations(before)]):
            call = self._cell.call(launch.rank, event)
            if bare_name(call.operation.name) == bare_name(launch.operation.name):
                return bool(call.flags & Flag.CACHED)
        return False

    @functools.cached_property
    def rivals(self) -> list[dict[int, Call]]:
        """Compilations that stand for each other, one by each member, though they are of different programs.

        They do if they differ only in their constants, or else if they are from the same line.
        """
        cell = self._cell
        if any(seen.overwritten or seen.torn or seen.damaged for seen in cell.ranks.values()):
            return []
        by_rest: dict[Hashable, dict[int, Call]] = defaultdict(dict)
        by_line: dict[Hashable, dict[int, Call]] = defaultdict(dict)
        for rank in cell.ranks:
            counts: Counter[Hashable] = Counter()
            for call in self._unshared(rank):
                line = call.group_id, call.operation.name, users_place_of(cell, call.site)
                counts[line] += 1
                by_line[line, counts[line]][rank] = call
                if constants := cell.tables.constants.get(call.signature):
                    rest = call.group_id, constants.rest
                    counts[rest] += 1
                    by_rest[rest, counts[rest]][rank] = call
        candidates = [*by_rest.values(), *by_line.values()]
        return [calls for calls in candidates if calls.keys() == first_value(calls).group.members]

    def _unshared(self, rank: int) -> Iterator[Call]:
        """A rank's compilations in this cell of programs that some members have never asked for."""
        events = joint_compilations(self._cell.ranks[rank].events)
        for row, key in enumerate(zip(events["group"].tolist(), events["signature"].tolist())):
            if self._is_unshared(*key):
                yield self._cell.call(rank, events[row])

    def _lacks_a_member(self, group: int, signature: int) -> bool:
        members = self._cell.tables.group(group).members
        return not self.missing(members, signature) <= self._ranks_by_program.get((signature, True), set())

    def _missing(self, members: frozenset[int], signature: int) -> frozenset[int]:
        """The members that have not given a program to XLA."""
        return members - self._ranks_by_program.get((signature, False), set())


def differing_constants(cell: Cell, calls: Mapping[int, Call]) -> dict[int, str]:
    """The first constant in which each rank's compilation differs. Empty if the programs differ in more than that."""
    entries = {}
    for rank, call in calls.items():
        if call.signature not in cell.tables.constants:
            return {}
        entries[rank] = cell.tables.constants[call.signature]
    if differ(entry.rest for entry in entries.values()):
        return {}
    listings = {entry: unpack(entry.values) for entry in set(entries.values())}
    for values in itertools.zip_longest(*listings.values(), fillvalue="absent"):
        if differ(values):
            by_entry = dict(zip(listings, values))
            return {rank: by_entry[entry] for rank, entry in entries.items()}
    return {}


def joint_compilations(events: Events) -> Events:
    """The records of compilations whose programs span ranks."""
    return events[np.flatnonzero(is_joint_compilation(events))]
