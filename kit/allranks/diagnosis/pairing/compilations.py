"""Compilations of programs that span ranks. On GPUs they wait for each other, in any order and across cells."""

from __future__ import annotations

import functools

import numpy as np

from allranks.trace.cell import Call, Cell, Events
from allranks.trace.masks import is_joint_compilation
from allranks.trace.records import Flag
from allranks.trace.tables import bare_name


class Compilations:
    """Who has compiled which program, going by its fingerprint."""

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self.missing = functools.cache(self._missing)

    @functools.cached_property
    def _ranks_by_program(self) -> dict[tuple[int, bool], set[int]]:
        """The ranks that have each program, by its signature and by whether it came from the persistent cache."""
        found: dict[tuple[int, bool], set[int]] = {}
        for rank, seen in self._cell.ranks.items():
            for events in (joint_compilations(seen.earlier), joint_compilations(seen.events)):
                are_cached = events["flags"] & Flag.CACHED > 0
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

    def _missing(self, members: frozenset[int], signature: int) -> frozenset[int]:
        """The members that have not given a program to XLA."""
        return members - self._ranks_by_program.get((signature, False), set())


def joint_compilations(events: Events) -> Events:
    """The records of compilations whose programs span ranks."""
    return events[np.flatnonzero(is_joint_compilation(events))]
