"""Sample a rank's memory on its host, and search for the line when it climbs."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable

import msgspec

from allranks.agent import cgroups
from allranks.agent.memory.limits import read_limits
from allranks.agent.memory.lines import LineSearch
from allranks.agent.memory.process import ChildMemory, own_bytes
from allranks.protocol.vitals import read_vitals
from allranks.trace.entries.base import Entry, Frame
from allranks.trace.entries.memory import HostMemory, MemoryGains, MemoryLimit
from allranks.trace.writing.live import Journal
from allranks.trace.writing.memory_series import MemorySeries
from allranks.verbose import tolerate

_PAUSE_SECONDS, _RISING_PAUSE_SECONDS = 0.1, 0.025
_RISE = 2 << 20  # between two readings
_LIMITS_SECONDS = 2.0  # so that those at a death are not older
_SEARCH_SECONDS, _SEARCH_SHARE = 0.2, 0.001  # of CPU time for all searches: at first, and of the cell's age


class MemoryWatch:
    """Reads in a thread of its own. Its entries wait for `write`, since each new line of a journal causes a flush.

    Args:
        pid: The rank's process.
        vitals: The descriptor of its vitals.
        status: Its journal.
        place: Gives the line that it is running.
        calls: Gives the number of its records.
    """

    def __init__(
        self, pid: int, vitals: int, status: Journal, place: Callable[[], Frame | None], calls: Callable[[], int]
    ) -> None:
        self._pid, self._vitals, self._status = pid, vitals, status
        self._place, self._calls = place, calls
        self._children, self._groups = ChildMemory(pid), cgroups.folders("memory")
        self._series = MemorySeries(HostMemory, time.time_ns())
        self._lock = threading.Lock()
        self._unwritten: list[Entry] = []
        self._gains: MemoryGains | None = None  # not yet written
        self._latest: HostMemory | None = None  # with the limits, but not always in the series
        self._was_nearly_full = False  # at the last sample
        self._used = self._of_children = 0  # at the last reading
        self._cell = 0
        self._search: LineSearch | None = None
        self._began_at, self._search_cost = time.monotonic(), 0.0

    def start(self) -> None:
        threading.Thread(target=self._run, daemon=True).start()

    def write(self) -> None:
        """Add to the journal what has gathered."""
        with self._lock:
            if self._gains:
                self._unwritten.append(self._gains)
            for entry in self._unwritten:
                self._status.add(entry)
            self._unwritten, self._gains = [], None

    def write_last(self) -> None:
        """Add the last reading of a rank that has died. Its memory is free by now, so the limits are not read anew."""
        self.write()
        if latest := self._latest:
            limits = tuple(_with_more_used(limit, self._used - latest.used) for limit in latest.limits)
            now = time.time_ns()
            self._status.add(self._series.sample(now, self._used, self._calls(), limits, children=self._of_children))

    def _run(self) -> None:
        with tolerate("sample the rank's memory", Exception):
            while (own := own_bytes(self._pid)) is not None:
                before = self._used
                self._take_in(own)
                pause = _RISING_PAUSE_SECONDS if self._used - before >= _RISE else _PAUSE_SECONDS
                if self._search:
                    self._go_on_searching(self._search, pause)
                else:
                    time.sleep(pause)

    def _take_in(self, own: int) -> None:
        vitals = read_vitals(self._vitals)
        if vitals.cell != self._cell:
            self._begin_cell(vitals.cell)
        children, now = self._children.private_bytes(), time.time_ns()
        self._used, self._of_children = own + children, children
        if vitals.compiling or not vitals.thread:
            self._series.forget_climb()
        if self._series.see(now, self._used):
            self._take_sample(now)
        elif self._latest is None or abs(now - self._latest.time) > _LIMITS_SECONDS * 1e9:
            self._latest = HostMemory(now, self._used, self._used, 0, self._limits())
            if self._latest.is_nearly_full and not self._was_nearly_full:  # through other processes, or shared memory
                self._take_sample(now)

    def _begin_cell(self, number: int) -> None:
        self._cell, self._children = number, ChildMemory(self._pid)
        self._search, self._search_cost, self._began_at = None, 0.0, time.monotonic()
        self._series.begin_cell(time.time_ns())

    def _take_sample(self, now: int) -> None:
        sample = self._series.sample(now, self._used, self._calls(), self._limits(), children=self._of_children)
        self._latest, self._was_nearly_full = sample, sample.is_nearly_full
        with self._lock:
            self._unwritten.append(sample)
        if sample.is_nearly_full:  # the kernel may kill this agent together with the rank
            self.write()
        allowance = _SEARCH_SECONDS + _SEARCH_SHARE * (time.monotonic() - self._began_at)
        if self._search is None and self._search_cost < allowance and (seconds := self._series.take_climb()):
            self._search = LineSearch(self._pid, self._place, self._calls, patience=seconds)

    def _go_on_searching(self, search: LineSearch, seconds: float) -> None:
        search.go_on(seconds)
        gains = search.gains()
        if gains.gains:
            with self._lock:
                self._gains = gains
        if search.is_over:
            self._search, self._search_cost = None, self._search_cost + search.cost
            self._series.forget_climb()
            self.write()

    def _limits(self) -> tuple[MemoryLimit, ...]:
        return read_limits(self._groups, os.environ)


def _with_more_used(limit: MemoryLimit, size: int) -> MemoryLimit:
    if limit.used is None:
        return limit
    return msgspec.structs.replace(limit, used=max(0, limit.used + size))
