"""Read a ring, or a stretch of it, into a NumPy array of records. `records` has the layout.

The bytes may come from a rank that is still writing, or from a damaged file, so every record is checked.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from allranks.trace import records
from allranks.trace.cell import EVENT, NO_EVENTS, Events
from allranks.trace.records import HEADER, HEADER_SIZE, RECORD, slot_at

# NumPy copies structured records field by field; as opaque blocks they move many times faster.
_BLOCK = np.dtype((np.void, RECORD.size))
_MAX_COUNT = 2**62

Fetch = Callable[[int, int], bytes | memoryview]  # by offset and length


class Contents(NamedTuple):
    events: Events  # oldest first
    torn: bool  # the newest records are missing or damaged
    damaged: bool = False  # older ones are
    unread: int = 0  # older records that the ring holds, and that were passed over


class RingReader:
    """Reads records by their serials. `fetch` gives the bytes of the ring, and `size` how many there are."""

    def __init__(self, fetch: Fetch, size: Callable[[], int]) -> None:
        self._fetch = fetch
        self._capacity, self.count = _read_header(fetch(0, HEADER_SIZE))
        # The size comes second: a writer adds records before it counts them.
        self.serials = _stored_serials(self._capacity, self.count, max(0, size() - HEADER_SIZE) // RECORD.size)
        self.torn = not self._capacity or self.serials.stop <= self.count
        self.damaged = len(self.serials) < min(self.count, self._capacity)

    def read(self, start: int, stop: int) -> Events:
        """The last unbroken run of intact records from `start` up to, but without, `stop`."""
        start, stop = max(start, self.serials.start), min(stop, self.serials.stop)
        if start >= stop:
            return NO_EVENTS
        wrap = start + self._capacity - (start - 1) % self._capacity  # the next serial that lies in the first slot
        events = self._slots(start, min(stop, wrap))
        if wrap < stop:
            events = join([events, self._slots(wrap, stop)])
        intact = (events["serial"] == np.arange(start, stop, dtype=np.uint64)) & (events["kind"] > 0)
        intact &= events["state"] > 0
        if intact.all():
            return events
        self.torn |= stop > self.count and not intact[-1]
        # A later serial is no damage: the rank has written on.
        self.damaged |= bool((events["serial"][~intact] <= self.count).any())
        return events[_last_run(intact)]

    def whole(self) -> Contents:
        return Contents(self.read(1, self.count + 1), self.torn, self.damaged)

    def _slots(self, start: int, stop: int) -> Events:
        length = (stop - start) * RECORD.size
        data = self._fetch(slot_at(start, self._capacity), length)
        if len(data) != length:
            data = bytes(data).ljust(length, b"\0")
        return np.frombuffer(data, EVENT)


def read_ring(data: bytes | bytearray) -> Contents:
    # bytes() copies a mirror's bytearray, which keeps changing, but not a file's bytes.
    view = memoryview(bytes(data))
    return RingReader(lambda offset, length: view[offset : offset + length], view.__len__).whole()


def _read_header(header: bytes | memoryview) -> tuple[int, int]:
    """The capacity and the number of records ever written; both 0 where the header is damaged."""
    if len(header) < HEADER_SIZE:
        return 0, 0
    magic, version, record_size, capacity, count = HEADER.unpack_from(header)
    if (magic, version, record_size) != (records.MAGIC, records.FORMAT, RECORD.size):
        return 0, 0
    if not capacity or count >= _MAX_COUNT:
        return 0, 0
    return capacity, count


def _stored_serials(capacity: int, count: int, slots: int) -> range:
    """The serials that a ring holds. Of a file that is cut short, only the lap that begins in its first slot."""
    if slots >= min(count, capacity):
        return range(max(1, count - capacity + 1), count + 1)
    first = count - (count - 1) % capacity
    return range(first, min(first + slots, count + 1))


def _last_run(mask: np.ndarray) -> slice:
    """Find the last unbroken run of true values."""
    if not mask.any():
        return slice(0, 0)
    stop = np.flatnonzero(mask)[-1] + 1
    last_gap = np.flatnonzero(~mask[:stop]).max(initial=-1)
    return slice(last_gap + 1, stop)


def join(parts: list[Events]) -> Events:
    """A faster `np.concatenate(parts)`."""
    return np.concatenate([part.view(_BLOCK) for part in parts]).view(EVENT)


def select(events: Events, which: np.ndarray) -> Events:
    """A faster `events[which]`, for a mask or for indices."""
    if which.dtype == bool and which.all():
        return events
    chosen: Events = events.view(_BLOCK)[which].view(EVENT)
    return chosen
