"""Read the bytes of a ring into a NumPy array of records. `records` has the layout.

The bytes may come from a rank that is still writing, or from a damaged file, so every record is checked.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from allranks.trace import records
from allranks.trace.cell import EVENT, NO_EVENTS, Events
from allranks.trace.records import HEADER, HEADER_SIZE, RECORD

# NumPy copies structured records field by field; as opaque blocks they move many times faster.
_BLOCK = np.dtype((np.void, RECORD.size))
_MAX_COUNT = 2**62


class Contents(NamedTuple):
    events: Events  # oldest first, without gaps
    torn: bool  # the newest records are missing or damaged


def read_ring(data: bytes | bytearray) -> Contents:
    if len(data) < HEADER_SIZE:
        return Contents(NO_EVENTS, torn=True)
    magic, version, record_size, capacity, count = HEADER.unpack_from(data)
    known_layout = (magic, version, record_size) == (records.MAGIC, records.FORMAT, RECORD.size)
    if not known_layout or capacity == 0 or count >= _MAX_COUNT:
        return Contents(NO_EVENTS, torn=True)

    stored = min(count, capacity, (len(data) - HEADER_SIZE) // RECORD.size)
    # bytes() copies a mirror's bytearray, which keeps changing, but not a file's bytes.
    events = np.frombuffer(bytes(data), EVENT, stored, HEADER_SIZE)
    expected_serials = np.arange(1, stored + 1, dtype=np.uint64)
    if count > capacity:
        # The ring has wrapped around: the slots before `oldest` hold the current lap, and the rest the one before.
        oldest = min(count % capacity, stored)
        before_this_lap = count - count % capacity
        expected_serials[:oldest] += np.uint64(before_this_lap)
        expected_serials[oldest:] += np.uint64(before_this_lap - capacity)
        expected_serials = np.roll(expected_serials, -oldest)
        events = join([events[oldest:], events[:oldest]])

    intact = (events["serial"] == expected_serials) & (events["kind"] > 0) & (events["state"] > 0)
    if not intact.all():
        events = events[_last_run(intact)]
    newest = int(events["serial"][-1]) if len(events) else 0
    return Contents(events, torn=newest != count)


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
