"""How much of a trace may be read. The numbers keep a verdict on 16,384 ranks under a minute and 2 GB."""

from __future__ import annotations

from dataclasses import dataclass

from allranks.trace.records import CAPACITY


@dataclass(frozen=True)
class Budget:
    """In records, of 120 bytes each."""

    whole_trace: int = 9_000_000  # a trace up to this size is read whole
    tails: int = 1 << 21  # for all rings together
    shortest_tail: int = 32
    longest_tail: int = 4096
    whole_ranks: int = 48 * CAPACITY  # for the ranks that are read whole

    # These cost time and no memory, since nearly all records are dropped again.
    rare_groups: int = 1 << 23  # to find the last call in groups that no tail shows
    search: int = 1024 * CAPACITY  # for each of the two steps that search the rings

    def tail_length(self, rings: int) -> int:
        return min(max(self.tails // max(rings, 1), self.shortest_tail), self.longest_tail)
