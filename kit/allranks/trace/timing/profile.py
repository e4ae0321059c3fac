"""Sum the samples of a rank's thread by what it did on which line."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from allranks.trace.entries.timing import SampledTime, Spent, Spot

_MOST_SPOTS, _MOST_STORED = 2000, 32


class SpotSample(NamedTuple):
    time: int
    seconds: float  # that it stands for
    spot: Spot
    is_polling: bool = False  # for a message, in a loop of the program's own
    is_in_launch: bool = False

    @property
    def may_be_blocked(self) -> bool:
        """Whether the thread may have been waiting for a launch, and not working ahead of it."""
        if self.spot.spent is Spent.WAITING:
            return self.spot.frame is None
        return self.spot.spent in (Spent.DEVICE, Spent.UNKNOWN)


@dataclass(slots=True)
class _SpotSum:
    samples: int = 0
    seconds: float = 0.0
    in_pauses: float = 0.0


@dataclass(slots=True)
class _Share:
    """Of some samples' seconds."""

    part: float = 0.0
    whole: float = 0.0

    def add(self, seconds: float, *, counts: bool) -> None:
        self.whole += seconds
        if counts:
            self.part += seconds

    @property
    def value(self) -> float:
        if not self.whole:
            return 0.0
        return self.part / self.whole


class Profile:
    def __init__(self) -> None:
        self._sums: dict[Spot, _SpotSum] = {}
        self.polling = _Share()  # of the gaps
        self.ahead = _Share()  # of the waits that need not block the thread
        self.inline = _Share()  # of those waits too: the thread itself ran the program
        self.has_lines = False

    def add_in_gap(self, sample: SpotSample, *, is_pause: bool) -> None:
        self.polling.add(sample.seconds, counts=sample.is_polling)
        self.has_lines |= sample.spot.frame is not None
        if not sample.is_polling:
            self._add(sample, is_pause)

    def add_in_flight(self, sample: SpotSample) -> None:
        """Add a sample from a time at which a launch was open."""
        self.ahead.add(sample.seconds, counts=not sample.may_be_blocked)
        self.has_lines |= sample.spot.frame is not None
        is_inline = sample.is_in_launch and sample.spot.spent is Spent.COMPUTING
        self.inline.add(sample.seconds, counts=is_inline)
        if not (sample.may_be_blocked or is_inline):
            self._add(sample, is_pause=False)

    def _add(self, sample: SpotSample, is_pause: bool) -> None:
        if sample.spot not in self._sums:
            if len(self._sums) >= _MOST_SPOTS:
                self._sums = dict(self._largest(_MOST_SPOTS // 2))
            self._sums[sample.spot] = _SpotSum()
        total = self._sums[sample.spot]
        total.samples += 1
        total.seconds += sample.seconds
        if is_pause:
            total.in_pauses += sample.seconds

    def _largest(self, count: int) -> list[tuple[Spot, _SpotSum]]:
        return sorted(self._sums.items(), key=lambda item: -item[1].seconds)[:count]

    def sampled(self, seconds: float) -> tuple[SampledTime, ...]:
        """The largest sums. They are scaled, since the records know better how many `seconds` they all make up."""
        whole = sum(total.seconds for total in self._sums.values())
        if not whole:
            return ()
        scale = seconds / whole
        times = []
        for spot, total in self._largest(_MOST_STORED):
            times.append(
                SampledTime(spot, total.samples, round(total.seconds * scale, 5), round(total.in_pauses * scale, 5))
            )
        return tuple(times)
