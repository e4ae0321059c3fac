"""Decide when to take the next sample, and how often its costly parts."""

from __future__ import annotations

import math
import random
import time

_FASTEST_SECONDS = 0.008
_SLOWEST_SECONDS = 0.08
_YOUNG_SECONDS = 5.0  # the pauses are shortest up to this age, and then grow in step with it
_IDLE_SECONDS = 1.0  # likewise for the time since the latest record
_USUAL_COST = 80e-6  # CPU seconds of a sample with its wake-up: 1% of a core at the fastest pace, 0.1% at the slowest
_COST_WEIGHT = 0.1  # of the latest sample in the mean


class Pace:
    """Samples a cell often while it is young, and more rarely as its sums grow sure.

    A delay grows with the time, and the error of its sum with the root of the time times the pause. So pauses that
    grow with the age keep a given share equally clear. A cell ages only while it makes calls, so that a long start-up
    does not use up its youth. Pauses are random, or a loop could be caught at the same point of each step.
    """

    def __init__(self) -> None:
        self._age = 0.0
        self._idle = 0.0
        self._cost = 0.0
        self._records = 0

    def note_cost(self, cost: float) -> None:
        """Take in the CPU seconds of a sample."""
        cost = min(cost, 3 * max(self._cost, _USUAL_COST))  # one costly sample must not leave a gap after it
        self._cost += _COST_WEIGHT * (cost - self._cost)

    def advance(self, seconds: float, records: int, *, is_compiling: bool) -> float:
        """Let the seconds between two samples pass, and return those that the later one stands for.

        They are fewer if the rank has just resumed its calls: a look at a loop says nothing of the start-up before it.
        `records` is how many the rank has written by now.
        """
        if records == self._records:
            self._idle += seconds
        else:
            idle_pause = self._mean_pause()
            self._records, self._idle = records, 0.0
            seconds *= self._mean_pause() / idle_pause
        if self._idle < _IDLE_SECONDS and not is_compiling:
            self._age += seconds
        return seconds

    def pause(self) -> float:
        """Return the seconds until the next sample."""
        return self._mean_pause() * random.uniform(0.5, 1.5)

    def _mean_pause(self) -> float:
        slowing = max(1, self._age / _YOUNG_SECONDS, self._idle / _IDLE_SECONDS)
        mean = min(_FASTEST_SECONDS * slowing, _SLOWEST_SECONDS)
        return mean * max(1, self._cost / _USUAL_COST)  # deep stacks and slow machines get fewer samples


class CpuBudget:
    """Spaces out a step whose cost grows with the rank's threads.

    Args:
        share: Of a core, that the step may take in the long run.
        savings: The seconds that it may take at once, after a time without.
        least_pause: The seconds between two steps.
    """

    def __init__(self, share: float, *, savings: float = 0.0, least_pause: float = 0.0) -> None:
        self._share, self._savings, self._least_pause = share, savings, least_pause
        self._due_at = -math.inf

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    def spend(self, seconds: float) -> None:
        earliest = time.monotonic() - self._savings / self._share
        self._due_at = max(self._due_at, earliest) + max(seconds / self._share, self._least_pause)
