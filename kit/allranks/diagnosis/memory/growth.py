"""Find steady growth in one series of samples. This needs no NumPy, so that an agent can afford to ask."""

from __future__ import annotations

import bisect
import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from allranks.trace.entries.memory import MemoryUse

LEAST_GROWTH = 64_000_000  # allocators and buffers of MPI may take tens of megabytes to settle

_PARTS = 5  # of a window, in each of which memory must have grown
_WEAKEST_PART, _WEAKEST_LAST_PART, _STRONGEST_PART = 0.35, 0.6, 2.5  # relative to a typical one
_SLOWING = 1.5
_SHORTER = 0.85  # the length of a window that is tried, relative to that before
_LEAST_CALLS = 10
_CLOSING_CALLS = 4  # a program may make these after its loop, when it has freed what the loop kept
_LEAST_SHARE_OF_CALLS = 0.25
_LEVEL = 0.03  # of the growth: a change that counts as none
_LEVEL_SHARE_OF_CALLS, _LEVEL_SHARE_OF_TIME = 1 / 10, 1 / 3
_MOST_SWING = 4  # above the floor, relative to the growth
_BRIEF_SECONDS, _LASTING_SECONDS, _LONG_SECONDS = 10.0, 30.0, 300.0
_LONGEST_LOADING_SECONDS = 3600.0
_SOON_SECONDS = 3600.0
_SOME_OF_ROOM, _MUCH_OF_ROOM = 0.1, 1 / 3


@dataclass(frozen=True)
class Growth:
    """A window, from the sample `first` to `last`, over which memory grew steadily."""

    first: MemoryUse
    settled: MemoryUse  # from here on the rate is taken, since the window may begin with a warm-up
    last: MemoryUse
    size: float  # in bytes, without single large allocations
    per_second: float

    @property
    def seconds(self) -> float:
        return max(1, self.last.time - self.first.time) / 1e9

    @property
    def calls(self) -> int:
        return self.last.calls - self.first.calls

    @property
    def share_of_room(self) -> float:
        """How much of the room under the tightest limit has gone meanwhile, also to others that share it."""
        before, after = self.first.tightest_limit, self.last.tightest_limit
        if before is None or after is None:
            return 0.0
        room = self.last.room_under(after)
        taken = max(self.size, self.first.room_under(before) - room)
        return taken / (taken + room)

    @property
    def is_running_out(self) -> bool:
        """Whether it has nearly filled a limit. A machine that others keep full does not count."""
        return self.last.is_nearly_full and self.share_of_room >= _MUCH_OF_ROOM

    @property
    def has_taken_room(self) -> bool:
        """Whether it is large enough to be blamed for a lack of memory."""
        return self.share_of_room >= _SOME_OF_ROOM

    @property
    def may_be_loading(self) -> bool:
        """Without calls, a leak looks just like the loading of data."""
        return self.calls < _PARTS


def is_urgent(seconds: float, share_of_room: float) -> bool:
    """Whether a job that runs on should hear of growth now. A cache looks the same until it is full, so not at once."""
    if share_of_room >= _MUCH_OF_ROOM:
        return True
    if seconds < _LASTING_SECONDS:
        return False
    return share_of_room >= _SOME_OF_ROOM or share_of_room >= seconds / _SOON_SECONDS


def steady_growth(samples: Sequence[MemoryUse]) -> Growth | None:
    """Return the longest window of steady growth that lasts to the end of the rank's loop, if there is one.

    Growth is measured against the rank's calls, so that pauses and a loaded machine do not matter. Time takes their
    place for a rank that makes none.
    """
    loop = _while_calling(samples)
    growth = _Floor(loop, [sample.calls for sample in loop]).growth(shortest=_LEAST_CALLS)
    if growth and _is_more_than_a_phase(growth, loop) and not _has_stopped(growth, samples):
        return growth
    growth = _Floor(samples, [sample.time / 1e9 for sample in samples]).growth(shortest=1.0)
    if growth and (growth.is_running_out or growth.seconds >= _LONGEST_LOADING_SECONDS):
        return growth
    return None


def _while_calling(samples: Sequence[MemoryUse]) -> Sequence[MemoryUse]:
    if not samples:
        return samples
    start = bisect.bisect_right(samples, samples[0].calls, key=_calls_of)
    end = bisect.bisect_right(samples, samples[-1].calls - _CLOSING_CALLS, key=_calls_of)
    return samples[start:end]


def _calls_of(sample: MemoryUse) -> int:
    return sample.calls


def _is_more_than_a_phase(growth: Growth, loop: Sequence[MemoryUse]) -> bool:
    """Whether it lasts long enough. A short phase at the end, such as gathering a checkpoint, grows steadily too."""
    if growth.calls >= _LEAST_SHARE_OF_CALLS * (loop[-1].calls - loop[0].calls):
        return True
    if growth.seconds >= _LONG_SECONDS or growth.is_running_out:
        return True
    return growth.seconds >= _BRIEF_SECONDS and growth.share_of_room >= _MUCH_OF_ROOM


def _has_stopped(growth: Growth, samples: Sequence[MemoryUse]) -> bool:
    """Whether memory has been level for many calls, or for long. A sample in which it has been freed shows nothing."""
    last = growth.last
    if (samples[-1].time - last.time) / 1e9 > max(growth.seconds, _BRIEF_SECONDS):
        return True
    held = [sample for sample in samples if sample.time <= last.time or sample.least > last.least - growth.size / 4]
    tolerance = _LEVEL * growth.size
    level_from, end = _level_from(held, tolerance), held[-1]
    if end.used > end.least + tolerance:  # that may be growth, or a temporary array
        end = held[-2]
    calls, seconds = end.calls - level_from.calls, (end.time - level_from.time) / 1e9
    if calls >= _LEVEL_SHARE_OF_CALLS * (end.calls - growth.first.calls):
        return True
    return calls >= _LEAST_CALLS and seconds >= _LEVEL_SHARE_OF_TIME * growth.seconds


def _level_from(samples: Sequence[MemoryUse], tolerance: float) -> MemoryUse:
    """The earliest sample after which memory never was lower than at the end, by more than this."""
    for sample in reversed(samples):
        if sample.least < samples[-1].least - tolerance:
            return sample
    return samples[0]


class _Floor:
    """At each sample but the last, the level below which memory never fell again. Temporary arrays do not raise it.

    `positions` says for each sample how far the rank had come, in calls or in seconds.
    """

    def __init__(self, samples: Sequence[MemoryUse], positions: Sequence[float]) -> None:
        self._samples, self._positions = samples, positions[:-1]
        self._lows = [sample.least for sample in samples[1:]]
        self._levels = list(itertools.accumulate(reversed(self._lows), min))[::-1]

    def growth(self, shortest: float) -> Growth | None:
        """Try ever shorter windows that end with the series, down to the length `shortest`."""
        longest = float("inf")
        for start, position in enumerate(self._positions):
            length = self._positions[-1] - position
            if length < shortest or self._levels[-1] - self._levels[start] < LEAST_GROWTH:
                return None
            if length > longest:
                continue
            longest = _SHORTER * length
            size = self._steady_size(position, length)
            if size < LEAST_GROWTH:
                continue
            if self._is_levelling_off(position, length, size) or self._is_part_of_sawtooth(start, length, size):
                return None
            if self._swing(start) > _MOST_SWING * size:  # samples then meet the low points by chance
                return None
            return self._growth_from(start, size)
        return None

    def _steady_size(self, begin: float, length: float) -> float:
        """By how much the floor rose in a window, or 0 unless it did so in every part, and did not slow down."""
        rises = self._rises(begin, length)
        median = statistics.median(rises)
        later = [rise if rise <= _STRONGEST_PART * median else median for rise in rises[1:]]
        typical = statistics.fmean(later)
        if min(rises) < _WEAKEST_PART * typical or later[-1] < _WEAKEST_LAST_PART * typical:
            return 0
        if sum(later[:2]) > _SLOWING * sum(later[-2:]):
            return 0
        return _PARTS * typical

    def _growth_from(self, start: int, size: float) -> Growth:
        begin, end = self._positions[start], self._positions[-1]
        second = bisect.bisect_right(self._positions, begin + (end - begin) / _PARTS) - 1
        settled, last = self._samples[second], self._samples[-2]
        size_since = size * (end - self._positions[second]) / (end - begin)
        return Growth(self._samples[start], settled, last, size, size_since * 1e9 / max(1, last.time - settled.time))

    def _is_levelling_off(self, begin: float, length: float, size: float) -> bool:
        """Whether it grew faster before the window, as a cache does that gets ever fewer new entries."""
        earlier = min(length, begin - self._positions[0])
        if earlier < length / 4:
            return False
        size_before = _PARTS * statistics.median(self._rises(begin - earlier, earlier))
        return size_before / earlier > _SLOWING * size / length

    def _is_part_of_sawtooth(self, start: int, length: float, size: float) -> bool:
        """Whether the rank has held about as much before, for about as long, and has given it back."""
        held = 0.0
        for row in range(start):
            if self._lows[row] - self._levels[row] >= size / 2:
                held += self._positions[row + 1] - self._positions[row]
        return held >= length / 4

    def _swing(self, start: int) -> float:
        """How far above the floor memory usually was, from a sample on."""
        return statistics.median(low - level for low, level in zip(self._lows[start:], self._levels[start:]))

    def _rises(self, begin: float, length: float) -> list[int]:
        """By how much the floor rose in each part of a window."""
        levels = []
        for part in range(_PARTS + 1):
            after = bisect.bisect_right(self._positions, begin + length * part / _PARTS)
            levels.append(self._levels[max(0, after - 1)])
        return [after - before for before, after in itertools.pairwise(levels)]
