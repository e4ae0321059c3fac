"""Work out, from the rises and falls of a process's memory, which lines took what it has kept."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from allranks.trace.entries.base import Frame

_GAP_SECONDS = 0.003  # between two rises that still belong to one allocation
_RECENT = 16  # allocations, among which one is looked for that has the size of a fall
_SAME_SIZE = 0.25


@dataclass
class _Allocation:
    line: Frame | None
    size: int
    time: float


class Ledger:
    """A fall takes back the latest allocation of its size, or else the latest of all. What is left was kept."""

    def __init__(self) -> None:
        self._allocations: list[_Allocation] = []
        self._open: _Allocation | None = None  # it may still be growing
        self._fallen = 0  # so far, in a fall that may go on

    def rise(self, time: float, size: int, line: Frame | None) -> None:
        """Take in a rise, with its line if that is known."""
        self._settle_fall()
        last = self._open
        if last and time - last.time <= _GAP_SECONDS and (line is None or last.line in (None, line)):
            if last.line is None:
                last.line = line
            last.size += size
            last.time = time
            return
        self._open = _Allocation(line, size, time)
        self._allocations.append(self._open)

    def fall(self, size: int) -> None:
        self._open = None
        self._fallen += size

    def stay(self) -> None:
        self._settle_fall()

    def kept(self, before: float) -> Counter[Frame | None]:
        """Return the bytes by line, of the allocations before a time. Later ones may yet be given back."""
        sizes: Counter[Frame | None] = Counter()
        for allocation in self._allocations:
            if allocation.time < before:
                sizes[allocation.line] += allocation.size
        return sizes

    def _settle_fall(self) -> None:
        size, self._fallen = self._fallen, 0
        if not size:
            return
        allocations = self._allocations
        for row in reversed(range(len(allocations))[-_RECENT:]):
            if abs(allocations[row].size - size) <= _SAME_SIZE * size:
                del allocations[row]
                return
        while allocations and allocations[-1].size <= size:
            size -= allocations.pop().size
        if allocations:
            allocations[-1].size -= size
