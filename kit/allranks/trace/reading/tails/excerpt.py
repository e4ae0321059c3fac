"""What has been read of one ring: its tail, and single records from further back."""

from __future__ import annotations

import bisect

import numpy as np

from allranks.trace.cell import NO_EVENTS, Events
from allranks.trace.entries.cells import Cut
from allranks.trace.masks import is_meeting, is_open, is_ordered, is_progress
from allranks.trace.reading.rings import Contents, RingReader, join, select

_NEAR = 32  # records on each side of a guess
_MOST_OPEN = 32  # from each end of a block, since a program may leave all its requests open


class Excerpt:
    """The records that have been read of a ring, for one cell. They are counted by serial.

    The tail has up to `length` records, and ends with the cell or at its cut.
    """

    def __init__(self, ring: RingReader, cell: int, cut: Cut | None, length: int) -> None:
        self._ring, self._cell = ring, cell
        self._first = ring.serials.start  # the oldest that the ring holds
        self._stop = self._end_of(cell, cut.time if cut else 2**63)
        self._start = max(self._first, self._stop - length)  # of the tail
        self._searched = self._start  # all from here on have been looked at
        self._tail = ring.read(self._start, self._stop)
        self._singles = NO_EVENTS
        self._oldest_searched = self._tail[:1].copy()
        self._cost = 0

    @property
    def skipped(self) -> int:
        """The number of records before the tail, of any cell."""
        return self._start - self._first

    @property
    def is_searched(self) -> bool:
        return self._searched <= self._first

    @property
    def searched_since(self) -> int:
        """The time from which on every record has been looked at."""
        if self.is_searched:
            return 0
        return int(self._oldest_searched["start"].max(initial=0))

    def contents(self) -> Contents:
        events = self._tail
        if len(self._singles):
            events = join([self._singles, self._tail])
        unread = self.skipped - len(self._singles)
        if len(self._tail) and self._tail["cell"][0] < self._cell:  # the tail begins before the cell
            unread = 0
        return Contents(events, self._ring.torn, self._ring.damaged, unread)

    def holds(self, group: int) -> bool:
        events = self.contents().events
        return group in events["group"][is_ordered(events)]

    def take_cost(self) -> int:
        """The number of records that searches have read, kept or not, since the last call."""
        cost, self._cost = self._cost, 0
        return cost

    def read_whole(self) -> None:
        """Read all older records. The tail stays as it was, since a running rank may have overwritten it by now."""
        older = self._ring.read(self._first, self._start)
        is_unbroken = len(older) and older["serial"][-1] + 1 in self._tail["serial"][:1]
        if is_unbroken or not len(self._tail):
            self._tail = join([older, self._tail])
        self._start = self._searched = self._first
        self._singles = NO_EVENTS

    def search_further(self, groups: set[int]) -> None:
        """Search four times as far, for the last call in each of `groups`."""
        self._search(self._searched - 3 * (self._stop - self._searched), groups)

    def search_to(self, depth: int) -> None:
        """Search about this far from the end, for the last call in any group."""
        self._search(self._stop - depth - _NEAR, None)

    def depths_of_last_calls(self) -> dict[int, int]:
        """For each group in the tail, how far from the end its last call lies."""
        rows = np.flatnonzero(is_meeting(self._tail))
        return dict(zip(self._tail["group"][rows].tolist(), (len(self._tail) - rows).tolist()))

    def depths_of_open_calls(self) -> list[int]:
        """How far from the end, roughly, this ring has open calls."""
        depths = self._stop - self._tail["serial"][is_open(self._tail)].astype(np.int64)
        return sorted(set((depths // _NEAR * _NEAR).tolist()))

    def look_at(self, depth: int) -> None:
        """Keep the open calls that lie about this far from the end."""
        block = self._read(self._stop - depth - 2 * _NEAR, min(self._start, self._stop - depth + _NEAR))
        self._keep(block, _open_rows(block))

    def find(self, group: int, position: int, guess: int) -> int | None:
        """Keep the collective at a position, and return its serial. The search begins at the serial `guess`."""
        low, high, reach = self._first, self._start, _NEAR
        middle = min(max(guess, low), high)
        while low < high:
            start, stop = max(low, middle - reach), min(high, middle + reach)
            block = self._read(start, stop)
            rows = np.flatnonzero(is_ordered(block) & (block["group"] == group) & (block["cell"] == self._cell))
            positions = block["seq"][rows]
            if len(found := rows[positions == position]):
                self._keep(block, found[:1])
                return int(block["serial"][found[0]])
            if len(rows) and positions[0] > position:
                high = start
            elif len(rows) or not len(block) or block["cell"][-1] < self._cell:  # too early, or overwritten by now
                low = stop
            elif (start, stop) == (low, high):
                break
            else:  # the group is rarely used
                reach *= 8
            middle = (low + high) // 2
        return None

    def _search(self, start: int, groups: set[int] | None) -> None:
        """Go back to `start`, and keep the last call in each group, the open calls and the latest progress."""
        start = max(self._first, start)
        if start >= self._searched:
            return
        block = self._read(start, self._searched)
        self._searched, self._oldest_searched = start, block[:1].copy()
        wanted = is_meeting(block)
        if groups is not None:
            wanted &= np.isin(block["group"], np.array(list(groups), np.uint64))
        newest_first = np.flatnonzero(wanted)[::-1]
        lanes = block["group"][newest_first] ^ is_ordered(block)[newest_first]  # other threads count their calls apart
        _, last_of_each = np.unique(lanes, return_index=True)
        rows = [_open_rows(block), newest_first[last_of_each]]
        if not is_progress(self.contents().events).any():
            rows.append(np.flatnonzero(is_progress(block))[-1:])
        self._keep(block, np.concatenate(rows))

    def _read(self, start: int, stop: int) -> Events:
        self._cost += max(0, stop - start)
        return self._ring.read(start, stop)

    def _keep(self, block: Events, rows: np.ndarray) -> None:
        if len(rows):
            singles = join([self._singles, select(block, rows)])
            _, distinct = np.unique(singles["serial"], return_index=True)
            self._singles = select(singles, distinct)

    def _end_of(self, cell: int, time: int) -> int:
        """The serial of the first record that belongs to a later cell, or began after `time`."""

        def is_later(serial: int) -> bool:
            record = self._ring.read(serial, serial + 1)
            return bool(len(record)) and (int(record["cell"][0]), int(record["start"][0])) > (cell, time)

        serials = self._ring.serials
        if not serials or not is_later(serials[-1]):
            return serials.stop
        return serials.start + bisect.bisect_left(serials, True, key=is_later)


def _open_rows(block: Events) -> np.ndarray:
    rows = np.flatnonzero(is_open(block))
    return np.concatenate([rows[:_MOST_OPEN], rows[-_MOST_OPEN:]])
