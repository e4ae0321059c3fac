"""Tell a thread that runs from one that is only ready to. Linux shows both in one state."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from allranks.agent.sampling.kernel import KernelFile
from allranks.trace.entries.timing import Spent

_KEPT_SHARE = 0.98  # of a debt, from one sample to the next
_HAS_QUOTA = re.compile(rb"^nr_periods [1-9]", re.M)
_THROTTLED = re.compile(rb"^throttled_(time|usec) ([0-9]+)", re.M)
_UNITS = {b"time": 1e-9, b"usec": 1e-6}  # in versions 1 and 2 of control groups


class _Debt:
    """The part of a growing total that no sample accounts for yet. It decays, so that only nearby samples do."""

    def __init__(self) -> None:
        self._total: float | None = None
        self._seconds = 0.0

    def update(self, total: float) -> None:
        if self._total is not None:
            self._seconds = self._seconds * _KEPT_SHARE + max(0.0, total - self._total)
        self._total = total

    def pay(self, seconds: float) -> bool:
        """Let a sample of so many seconds stand for the debt, if that brings it nearer to zero."""
        if self._seconds <= seconds / 2:
            return False
        self._seconds -= seconds
        return True


class Starvation:
    """Counts just so many of a thread's runnable samples as starved that they add up to the kernel's own total.

    Args:
        groups: The folders of the control groups that it is in.
    """

    def __init__(self, groups: Iterable[Path]) -> None:
        statistics = [KernelFile(folder / "cpu.stat") for folder in groups]
        self._limited = [file for file in statistics if _HAS_QUOTA.search(file.read())]
        self._ready, self._throttled = _Debt(), _Debt()

    def update(self, ready_seconds: float) -> None:
        """Take in, at each sample, for how long the thread has been ready without a CPU in all."""
        self._ready.update(ready_seconds)
        throttled_seconds = 0.0
        for file in self._limited:
            if found := _THROTTLED.search(file.read()):
                throttled_seconds += int(found[2]) * _UNITS[found[1]]
        self._throttled.update(throttled_seconds)

    def of_runnable_sample(self, seconds: float) -> Spent | None:
        """Return what kept the thread from running during a sample, or None if it counts as running."""
        if not self._ready.pay(seconds):
            return None
        if self._throttled.pay(seconds):
            return Spent.THROTTLED
        return Spent.DESCHEDULED
