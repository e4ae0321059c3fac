"""Sum the CPU time of XLA's threads over the steady run."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

_MOST_WAITING = 10_000


class _Reading(NamedTuple):
    start: int
    stop: int
    seconds: float


class DeviceCpu:
    """Readings are too sparse to be placed in rounds. Those that lie wholly in the steady run give its rate."""

    def __init__(self) -> None:
        self._waiting: deque[_Reading] = deque(maxlen=_MOST_WAITING)
        self._read_at = 0
        self._cpu = self._wall = 0.0

    def add_reading(self, time: int, seconds: float) -> None:
        """Add the CPU seconds since the reading before."""
        self._waiting.append(_Reading(self._read_at, time, seconds))
        self._read_at = time

    def settle(self, began: int, ended: int, known_until: int) -> None:
        """Count the readings from `began` to `ended`, and drop the others up to the latest call."""
        while self._waiting and self._waiting[0].stop <= known_until:
            reading = self._waiting.popleft()
            if began <= reading.start and reading.stop <= ended:
                self._cpu += reading.seconds
                self._wall += (reading.stop - reading.start) / 1e9

    def seconds_in(self, run_seconds: float) -> float | None:
        if self._wall <= 0:
            return None
        return run_seconds * self._cpu / self._wall
