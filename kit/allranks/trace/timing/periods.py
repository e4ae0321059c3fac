"""Sum the rounds by period. The periods double in length whenever the run outgrows them."""

from __future__ import annotations

import numpy as np

from allranks.trace.entries.timing import Periods

_PERIODS = 64
_FIRST_PERIOD = 1_000_000  # nanoseconds


class PeriodSums:
    def __init__(self) -> None:
        self._period = _FIRST_PERIOD
        self._sums = np.zeros((3, _PERIODS))  # of calls, gaps and waits

    def add(self, ages: np.ndarray, gaps: np.ndarray, waits: np.ndarray) -> None:
        """Add rounds that ended so many nanoseconds into the steady run, in order."""
        while ages[-1] >= self._period * _PERIODS:
            self._period *= 2
            halved = self._sums[:, 0::2] + self._sums[:, 1::2]
            self._sums = np.concatenate([halved, np.zeros_like(halved)], axis=1)
        edges = np.searchsorted(ages, np.arange(_PERIODS + 1) * self._period)
        for period in np.flatnonzero(np.diff(edges)):
            within = slice(edges[period], edges[period + 1])
            self._sums[:, period] += within.stop - within.start, gaps[within].sum(), waits[within].sum()

    def periods(self) -> Periods:
        used = len(np.trim_zeros(self._sums[0], "b"))
        calls, gaps, waits = self._sums[:, :used].round(5).tolist()
        return Periods(self._period / 1e9, tuple(map(int, calls)), tuple(gaps), tuple(waits))
