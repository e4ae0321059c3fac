"""Find the lines at which a rank's memory grows, by watching it closely for a few seconds.

An ordinary sample would miss a line that allocates for two milliseconds, and blame the long wait after it.
"""

from __future__ import annotations

import mmap
import time
from collections.abc import Callable
from typing import NamedTuple

from allranks.agent.memory.ledger import Ledger
from allranks.agent.sampling.kernel import KernelFile
from allranks.trace.entries.base import Frame
from allranks.trace.entries.memory import MemoryGains
from allranks.trace.writing.memory_series import gains_entry

_POLL_SECONDS, _CONFIRM_SECONDS = 0.0007, 0.0001
_SUSPECT_SECONDS = 0.0005  # for which memory may seem level within an allocation, since huge pages come singly
_LEAST_RISE = 64 << 10  # that confirms a suspect; any line may touch a page or two
_CPU_SECONDS = 0.2  # that one search may cost
_LEAST_PATIENCE = 0.3
_SETTLED = 2 / 3  # of a search; what was allocated in that part has had time to be freed


class _Suspect(NamedTuple):
    line: Frame | None
    calls: int
    time: float
    is_first: bool  # of several rises in a row

    def is_confirmed_by(self, later: _Suspect) -> bool:
        """In a fast loop, memory rises between any two polls. So the rank must have made no call, or been level."""
        return later.calls == self.calls or (self.is_first and later.time - self.time <= _SUSPECT_SECONDS)


class LineSearch:
    """One such search. A line gets the blame only if memory rose both just before the rank was seen there, and after.

    Args:
        pid: The rank's process.
        place: Gives the line that it is running.
        calls: Gives the number of its records.
        patience: The search is over once memory has reached no new peak for so many seconds.
    """

    def __init__(self, pid: int, place: Callable[[], Frame | None], calls: Callable[[], int], patience: float) -> None:
        self._statm = KernelFile(f"/proc/{pid}/statm")
        self._place, self._calls = place, calls
        self._patience = max(patience, _LEAST_PATIENCE)
        self._ledger = Ledger()
        self._suspect: _Suspect | None = None
        self._since = time.time_ns()
        self._began_at = self._peaked_at = time.monotonic()
        self._level = self._peak = self._read_level()
        self.cost = 0.0  # in seconds of CPU time

    @property
    def is_over(self) -> bool:
        return self.cost >= _CPU_SECONDS or time.monotonic() - self._peaked_at > self._patience

    def go_on(self, seconds: float) -> None:
        deadline, began = time.monotonic() + seconds, time.thread_time()
        while time.monotonic() < deadline:
            time.sleep(_CONFIRM_SECONDS if self._suspect and self._suspect.is_first else _POLL_SECONDS)
            self._poll()
        self.cost += time.thread_time() - began

    def gains(self) -> MemoryGains:
        """Return what has been found so far."""
        settled = self._began_at + _SETTLED * (self._peaked_at - self._began_at)
        return gains_entry(self._since, time.time_ns(), self._ledger.kept(before=settled))

    def _poll(self) -> None:
        before, self._level = self._level, self._read_level()
        now, suspect = time.monotonic(), self._suspect
        if self._level < before:
            self._ledger.fall(before - self._level)
            self._suspect = None
            return
        if self._level == before:
            self._ledger.stay()
            if suspect and now - suspect.time > _SUSPECT_SECONDS:
                self._suspect = None
            return
        self._suspect = _Suspect(self._place(), self._calls(), now, is_first=suspect is None)
        line, rise = None, self._level - before
        if suspect and rise >= _LEAST_RISE and suspect.is_confirmed_by(self._suspect):
            line = suspect.line
        self._ledger.rise(now, rise, line)
        if self._level > self._peak:
            self._peak, self._peaked_at = self._level, now

    def _read_level(self) -> int:
        fields = self._statm.read().split()
        if not fields:
            return 0
        _, resident, shared, *_ = fields
        return (int(resident) - int(shared)) * mmap.PAGESIZE
