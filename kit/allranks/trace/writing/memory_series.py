"""Choose the readings of a rank's memory that go into its trace, so that a job of a week leaves a few hundred."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from allranks.trace.entries.base import Frame
from allranks.trace.entries.memory import Gain, MemoryGains, MemoryLimit, MemoryUse

T = TypeVar("T", bound=MemoryUse)

_LEAST_PAUSE = 150_000_000  # nanoseconds between regular samples
_PAUSES_PER_AGE = 16
_STRIDE, _LEAST_STRIDE = 8 << 20, 1 << 20
_STRIDES_PER_LEVEL = 50
_STRIDES_PER_ROOM = 4
_MOST_EXTRAS = 1500
_RUNG, _RUNGS = 6 << 20, 4  # a climb is so many rises of the least level
_SLOW_RUNG = 5_000_000_000  # nanoseconds, after which a rise counts though the rank has made no call
_MOST_GAINS = 8


class MemorySeries(Generic[T]):
    """Regular samples get sparser as the cell gets older. An extra one is taken when memory passes its recent peak.

    So a leak that begins on the fifth day is seen in detail, and the last sample before a limit is close to it.
    """

    def __init__(self, kind: type[T], now: int) -> None:
        self._kind = kind
        self._least: int | None = None  # since the last sample
        self._most = 0  # since the last regular sample
        self._peak = 0
        self._stride = _STRIDE
        self.begin_cell(now)

    def begin_cell(self, now: int) -> None:
        self._began = self._regular_due = now
        self._extras = 0
        self._rungs: list[T] = []

    def see(self, now: int, used: int) -> bool:
        """Take in a reading, and return whether it should become a sample."""
        if self._least is None or used < self._least:
            self._least = used
        self._most = max(self._most, used)
        if now >= self._regular_due:
            return True
        return used >= self._peak + self._stride and self._extras < _MOST_EXTRAS

    def sample(self, now: int, used: int, calls: int, limits: tuple[MemoryLimit, ...], **fields: Any) -> T:
        """Make a sample of the reading that was seen last. `fields` are those that its kind adds."""
        least = used if self._least is None else self._least
        sample = self._kind(now, used, least, calls, limits, **fields)
        self._least = used
        if now >= self._regular_due:
            self._regular_due = now + max(_LEAST_PAUSE, (now - self._began) // _PAUSES_PER_AGE)
            self._peak, self._most = self._most, used
        else:
            self._extras += 1
            self._peak = max(self._peak, used)
        self._stride = _stride_after(sample)
        self._follow_climb(sample)
        return sample

    def take_climb(self) -> float:
        """If memory has climbed step by step, so that its line is worth a search: in how many seconds. Else 0."""
        rungs = self._rungs
        if len(rungs) <= _RUNGS:
            return 0
        self._rungs = rungs[-1:]
        return (rungs[-1].time - rungs[0].time) / 1e9

    def forget_climb(self) -> None:
        self._rungs = []

    def _follow_climb(self, sample: T) -> None:
        rungs = self._rungs
        if not rungs or sample.least < rungs[-1].least - _RUNG:
            self._rungs = [sample]
            return
        has_gone_on = sample.calls > rungs[-1].calls or sample.time - rungs[-1].time >= _SLOW_RUNG
        if has_gone_on and sample.least >= rungs[-1].least + _RUNG:
            self._rungs = [*rungs[-_RUNGS:], sample]


def _stride_after(sample: MemoryUse) -> int:
    """The rise that is worth an extra sample. It shrinks near a limit."""
    stride = max(_STRIDE, sample.used // _STRIDES_PER_LEVEL)
    if limit := sample.tightest_limit:
        stride = min(stride, sample.room_under(limit) // _STRIDES_PER_ROOM)
    return max(stride, _LEAST_STRIDE)


def gains_entry(since: int, until: int, sizes: Mapping[Frame | None, int], *, on_device: bool = False) -> MemoryGains:
    """Make an entry of the largest of these changes, which are given by line."""
    gains = [Gain(frame, size) for frame, size in sizes.items() if size]
    gains.sort(key=lambda gain: -abs(gain.size))
    return MemoryGains(until, since, tuple(gains[:_MOST_GAINS]), on_device)
