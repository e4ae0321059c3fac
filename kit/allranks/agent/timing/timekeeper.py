"""Follow the rank's cells, sum up those that loop for a while, and keep the latest sums in the trace."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from allranks import ranges
from allranks.agent.entries import entries_in, has_entry
from allranks.agent.sampling.samples import SampleFeed
from allranks.agent.timing.loops import LoopDetector
from allranks.arrays.loading import load_numpy_without_threads
from allranks.trace import records
from allranks.trace.changes import Change, JournalTail
from allranks.trace.entries.base import Entry
from allranks.trace.entries.cells import Begin, Cut, End, Return
from allranks.trace.entries.process import Death, Exit, Identity, ProcessState, Settings
from allranks.trace.entries.timing import Timing
from allranks.trace.timing.stored import pack_timing
from allranks.trace.writing.live import Journal
from allranks.verbose import tolerate

if TYPE_CHECKING:
    from allranks.agent.timing.summing import CallNames, CellSumming

_SLOWEST_SECONDS, _FASTEST_SECONDS = 0.5, 0.03  # between two looks
_RECORDS_PER_LOOK = records.CAPACITY // 3
_SUSPENDED_SECONDS = 1.0  # by which a look must be late for the job to count as suspended
_SUMS_SECONDS = 1.0  # between two additions to the sums, unless the rings would overflow
_STORES_PER_AGE, _LONGEST_STORE_SECONDS = 50, 30.0
_MOST_EXCUSES = 1000


class Timekeeper:
    """Any thread may use it. `fds` has the descriptors of the rank's files, by name."""

    def __init__(self, fds: Mapping[str, int], samples: SampleFeed, status: Journal) -> None:
        self._fds, self._feed, self._status = fds, samples, status
        self._journal = JournalTail(records.STATUS, fds[records.STATUS])
        self._lock = threading.Lock()
        self._finishing: threading.Thread | None = None
        self._rank: int | None = None
        self._backend = ""
        self._is_stopped = False
        self._cores = ranges.spell(_own_cores())
        self._names: CallNames | None = None
        self._looked_at = time.time_ns()
        self._pause = _SLOWEST_SECONDS
        self._loops = LoopDetector(fds)
        self._count = 0
        self.latest: Timing | None = None  # of the present cell
        self._begin_cell(0)

    def _begin_cell(self, number: int) -> None:
        if self.latest:
            self._status.add(self.latest)
        self._cell, self.latest = number, None
        self._summing: CellSumming | None = None
        self._excuses: list[tuple[int, int]] = []
        self._summed_count = self._count
        self._summed_at = self._stored_at = 0

    def start(self) -> None:
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        with tolerate("keep the rank's timing", Exception):
            while True:
                time.sleep(self._pause)
                with self._lock:
                    self._look(is_urgent=False)

    def finish_if_ended(self, changes: Sequence[Change], seconds: float) -> bool:
        """Store the sums at once if these changes tell of an end, which a verdict may follow. Returns whether so.

        That may have to read NumPy or the user's sources from a slow disk. The caller waits only for so many seconds.
        """
        is_overdue = self._finishing is not None and self._finishing.is_alive()
        if is_overdue or not has_entry(changes, Return, End, Exit, Cut, Death):
            return False
        self._finishing = threading.Thread(target=self.refresh, daemon=True)
        with tolerate("start a thread for the sums", RuntimeError):
            self._finishing.start()
            self._finishing.join(seconds)
        return self.latest is not None

    def refresh(self) -> Timing | None:
        """Bring the sums up to date, and return them."""
        with self._lock, tolerate("sum up the rank's timing", Exception):
            self._look(is_urgent=True)
        return self.latest

    def _look(self, *, is_urgent: bool) -> None:
        looked_at, now = self._looked_at, time.time_ns()
        self._looked_at = now
        self._follow_status()
        if now - looked_at > (self._pause + _SUSPENDED_SECONDS) * 1e9:  # as were we, or the clock was set
            self._excuses.append((looked_at, now))
        if now < looked_at and self._summing:  # the clock was set back, so earlier times no longer compare
            self._start_summing(only_new=True)
        del self._excuses[:-_MOST_EXCUSES]
        before, self._count = self._count, self._loops.count()
        if self._count - before > _RECORDS_PER_LOOK:  # it never slows again, or a burst could hide a pause
            self._pause = max(self._pause / 2, _FASTEST_SECONDS)

        unread = self._count - self._summed_count
        may_start = self._summing is None and self._rank is not None and (is_urgent or self._count != before)
        if may_start and self._loops.is_in_loop(self._cell, unread):
            self._start_summing()
        is_due = now - self._summed_at >= _SUMS_SECONDS * 1e9 or unread > _RECORDS_PER_LOOK // 2
        if self._summing and (is_urgent or is_due):
            self._summed_at, self._summed_count = now, self._count
            self._add(self._summing, is_urgent)

    def _follow_status(self) -> None:
        for entry in entries_in(self._journal.changes(), Begin, Identity, Settings, ProcessState):
            self._follow(entry)

    def _follow(self, entry: Entry) -> None:
        match entry:
            case Begin():
                self._begin_cell(entry.cell)
            case Identity():
                self._rank = entry.rank if entry.size > 1 else None
            case Settings():
                self._backend = entry.values.get("backend", self._backend)
            case ProcessState(state="stopped"):  # short stops are a way to throttle a process, and count
                self._is_stopped = True
                margin = int(_SUSPENDED_SECONDS * 1e9)
                self._excuses.append((entry.time - margin, entry.time + margin))
            case ProcessState() if self._is_stopped:
                self._is_stopped = False
            case ProcessState():  # it has stood at the prompt, or has waited for a rank that did
                self._excuses.append((entry.time, entry.time))

    def _start_summing(self, *, only_new: bool = False) -> None:
        load_numpy_without_threads()
        from allranks.agent.timing.summing import CallNames, CellSumming

        assert self._rank is not None
        self._names = self._names or CallNames(self._fds[records.TABLES])
        self._summing = CellSumming(self._cell, self._rank, self._fds, self._names)
        if only_new:
            self._summing.skip_records()
            self.latest, self._summed_at = None, 0

    def _add(self, summing: CellSumming, is_urgent: bool) -> None:
        for start, stop in self._excuses:
            summing.sums.excuse(start, stop)
        self._excuses.clear()
        summing.add(self._feed, has_jax=bool(self._backend))

        if is_urgent or self._is_store_due(summing):
            self._stored_at = self._summed_at
            self.latest = summing.sums.timing(has_cpu_devices=self._backend == "cpu", cores=self._cores)
            if self.latest:
                os.pwrite(self._fds[records.TIMING], pack_timing(self.latest), 0)

    def _is_store_due(self, summing: CellSumming) -> bool:
        if self.latest is None:
            return True
        seconds = min(self.latest.span / _STORES_PER_AGE, _LONGEST_STORE_SECONDS)
        return self.latest.ended < summing.sums.ended and self._summed_at - self._stored_at >= seconds * 1e9


def _own_cores() -> Iterable[int]:
    """Those that the rank was started on, since we have inherited them."""
    if sys.platform == "linux":
        return os.sched_getaffinity(0)
    return range(os.cpu_count() or 1)
