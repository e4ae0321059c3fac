"""A logarithmic scale with a place for zero, since runs may agree to the last bit, or not in the first."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from allranks.diagnosis.numbers.outcome import percent
from allranks.views.charts import Tick

_LEAST, _MOST = 1e-18, 1.0  # shares beyond these are drawn at the ends
_MAX_STEPS = 4  # between powers of ten that get a tick


class LogScale:
    """Gives shares a height from 0 to 1. The lowest tick is for zero, and the others are for powers of ten."""

    def __init__(self, shares: Iterable[float]) -> None:
        positive = np.clip([share for share in shares if share > 0] or [1.0], _LEAST, _MOST)
        self._highest = math.ceil(math.log10(positive.max()))
        decades = self._highest - math.floor(math.log10(positive.min()))
        self._step = max(1, math.ceil(decades / _MAX_STEPS))
        self._lowest = self._highest - self._step * math.ceil(decades / self._step)

    def height(self, share: float) -> float:
        if share <= 0:
            return 0.0
        if not share < _MOST:  # NaN too
            return 1.0
        zero = self._lowest - self._step
        return (math.log10(max(share, _LEAST)) - zero) / (self._highest - zero)

    def ticks(self) -> list[Tick]:
        zero = self._lowest - self._step
        ticks = [Tick(0.0, "0")]
        for power in range(self._lowest, self._highest + 1, self._step):
            ticks.append(Tick((power - zero) / (self._highest - zero), percent(10.0**power)))
        return ticks
