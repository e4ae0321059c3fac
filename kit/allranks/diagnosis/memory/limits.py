"""Add up the ranks that share a limit: those of one control group, or of one host."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from allranks.trace.cell import Cell, RankCell
from allranks.trace.entries.memory import LimitOf, MemoryLimit, MemoryUse


@dataclass(frozen=True)
class SharedLimit:
    """A limit as one rank last saw it."""

    of: str  # a `LimitOf`
    size: int
    used: int  # by all that it covers, which may be more than these ranks
    ranks: tuple[int, ...]

    @property
    def room(self) -> int:
        return max(0, self.size - self.used)


def samples_of(seen: RankCell, *, on_device: bool) -> Sequence[MemoryUse]:
    """A rank's samples up to the end of its code. After that it may wait for long, and free all that it had."""
    samples: Sequence[MemoryUse] = seen.device_memory if on_device else seen.host_memory
    if seen.returned is None or (seen.death and not seen.error):
        return samples
    return samples[: bisect.bisect_right(samples, seen.returned.time, key=lambda sample: sample.time)]


class Limits:
    """The limits of all ranks, either on their hosts or on their devices."""

    def __init__(self, cell: Cell, *, on_device: bool) -> None:
        self._cell = cell
        self.latest: dict[int, MemoryUse] = {}  # by rank
        members = defaultdict(list)
        for rank, seen in cell.ranks.items():
            if samples := samples_of(seen, on_device=on_device):
                self.latest[rank] = samples[-1]
                for limit in samples[-1].limits:
                    members[self._identity(rank, limit)].append(rank)
        self._members = {identity: tuple(ranks) for identity, ranks in members.items()}

    def of(self, rank: int, sample: MemoryUse | None = None) -> list[SharedLimit]:
        """A rank's limits at one of its samples, by default the latest. That with the least room comes first."""
        sample = sample or self.latest.get(rank)
        if sample is None:
            return []
        shared = []
        for limit in sample.limits:
            ranks = self._members.get(self._identity(rank, limit), (rank,))
            used = limit.used
            if used is None:
                used = sample.used + sum(self.latest[peer].used for peer in ranks if peer != rank)
            shared.append(SharedLimit(limit.of, limit.size, used, ranks))
        return sorted(shared, key=lambda limit: limit.room)

    def _identity(self, rank: int, limit: MemoryLimit) -> Hashable:
        if limit.of == LimitOf.DEVICE:  # each process has a pool of its own, also on a GPU that several use
            return rank
        return self._cell.ranks[rank].host, limit.of, limit.key
