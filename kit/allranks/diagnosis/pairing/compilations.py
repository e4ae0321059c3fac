"""Compilations of programs that span ranks. On GPUs they wait for each other, in any order and across cells."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from allranks.diagnosis.faults import MOST_NOTES
from allranks.english import label, subject
from allranks.trace.cell import Call, Cell, Events, RankCell
from allranks.trace.entries import Frame, at_line
from allranks.trace.masks import is_joint_compilation
from allranks.trace.records import CAPACITY, Flag
from allranks.trace.tables import bare_name

_ON_ALL = "Run that line on all ranks, or work on a rank's own part, such as x.addressable_data(0)."
CACHE_ADVICE = (
    "Give all ranks one jax_compilation_cache_dir on a shared file system, or none. Only rank 0 writes to it, so a "
    "folder on each host's own disk serves only the ranks of one host."
)


class Compilations:
    """Who has compiled which program, going by its fingerprint."""

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self.missing = functools.cache(self._missing)

    @functools.cached_property
    def _ranks_by_program(self) -> dict[tuple[int, bool], set[int]]:
        """By signature, and by whether the program came from the persistent cache."""
        found: dict[tuple[int, bool], set[int]] = {}
        for rank, seen in self._cell.ranks.items():
            for events in (_joint(seen.earlier), _joint(seen.events)):
                for key in zip(events["signature"].tolist(), (events["flags"] & Flag.CACHED > 0).tolist()):
                    found.setdefault(key, set()).add(rank)
        return found

    def compiled(self, call: Call) -> set[int]:
        return self._ranks_by_program.get((call.signature, False), set())

    def cached(self, call: Call) -> set[int]:
        """The ranks that took this program from the persistent cache, and so never gave XLA their share."""
        return self._ranks_by_program.get((call.signature, True), set()) - self.compiled(call)

    def is_from_the_cache(self, launch: Call) -> bool:
        """Going by the rank's latest compilation of that name."""
        seen = self._cell.ranks[launch.rank]
        for event in [*_joint(seen.earlier), *_joint(seen.events[seen.events["start"] < launch.start])][::-1]:
            call = self._cell.call(launch.rank, event)
            if bare_name(call.operation.name) == bare_name(launch.operation.name):
                return bool(call.flags & Flag.CACHED)
        return False

    def _missing(self, members: frozenset[int], signature: int) -> frozenset[int]:
        return members - self._ranks_by_program.get((signature, False), set())

    def notes(self) -> Iterator[str]:
        """Of a cell without a finding, on whatever devices: the compilations that could hang a job on GPUs."""
        cell = self._cell
        if cell.cut or not all(seen.ended and _is_whole(seen) for seen in cell.ranks.values()):
            return
        lone: dict[tuple[Frame | None, frozenset[int]], Call] = {}
        for call in self._first_of_each_program():
            missing = self.missing(call.group.members, call.signature).intersection(cell.ranks)
            if missing and not self._is_up_to_the_cpu(call):
                lone.setdefault((call.frame, missing), call)
        for (_, missing), call in list(lone.items())[:MOST_NOTES]:
            yield self._note(call, missing)

    def _is_up_to_the_cpu(self, call: Call) -> bool:
        """On CPUs only rank 0 ever hits the persistent cache, whatever its folder. That says nothing about GPUs."""
        on_cpu = self._cell.ranks[call.rank].settings.get("backend") == "cpu" and not call.flags & Flag.SHARED
        return on_cpu and self.missing(call.group.members, call.signature) <= self.cached(call)

    def _first_of_each_program(self) -> Iterator[Call]:
        """Of this cell's compilations that reached XLA. All ranks have much the same ones."""
        known: set[int] = set()
        for rank, seen in self._cell.ranks.items():
            events = _joint(seen.events)
            events = events[events["flags"] & Flag.CACHED == 0]
            for row, signature in enumerate(events["signature"].tolist()):
                if signature not in known:
                    known.add(signature)
                    yield self._cell.call(rank, events[row])

    def _note(self, call: Call, missing: frozenset[int]) -> str:
        what = f"{label(self.compiled(call)).capitalize()} compiled {call.operation.name}{at_line(call.frame)}"
        if cached := self.cached(call):
            how, advice = f"which {label(cached)} took from the persistent cache", CACHE_ADVICE
        else:
            how, advice = f"a program that {subject(missing, 'is', 'are')} part of but did not compile", _ON_ALL
        risk = "Without the guard that hangs" if call.flags & Flag.SHARED else "On GPUs that hangs"
        return f"{what}, {how}. {risk} whenever XLA has kernels to tune, since ranks share that work. {advice}"


def _joint(events: Events) -> Events:
    return events[np.flatnonzero(is_joint_compilation(events))]


def _is_whole(seen: RankCell) -> bool:
    """Whether the ring still holds all that the rank has ever compiled."""
    has_wrapped = len(seen.events) and seen.events["serial"].max() > CAPACITY
    return not (has_wrapped or seen.overwritten or seen.torn or seen.damaged)
