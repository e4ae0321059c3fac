"""How much CPU time XLA's own threads take. On the CPU backend they are the devices."""

from __future__ import annotations

import contextlib
import os
import time

from allranks.agent.sampling import kernel
from allranks.agent.sampling.pace import CpuBudget

_NAMES = (b"tf_XLAEigen", b"tf_XLAExecute", b"tf_XLAPjRtCpu", b"tf_XLATfrtCpu")  # those that compile have other names
_SHARE = 0.001  # of a core, at most, for readings and again for searches
_LEAST_PAUSE = 0.1


class XlaThreads:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._readings = CpuBudget(_SHARE, least_pause=_LEAST_PAUSE)
        self._searches = CpuBudget(_SHARE, least_pause=_LEAST_PAUSE)
        self._threads: set[int] = set()
        self._running: dict[int, float] = {}  # by thread, as of the last reading
        self._others: set[int] = set()
        self._seen: set[int] = set()
        self._searched_with = 0  # links to the folder of threads, or 0 if some had yet to name themselves

    def new_seconds(self) -> float | None:
        """Return their CPU time since the last answer. None if it is too early, or there are no such threads."""
        if not self._readings.is_due:
            return None
        if self._searches.is_due:
            began = time.thread_time()
            with contextlib.suppress(OSError):  # the process has ended, or there is no /proc
                self._search()
            self._searches.spend(time.thread_time() - began)
        began = time.thread_time()
        before = self._running
        self._running = {thread: kernel.running_seconds(self._pid, thread) for thread in self._threads}
        self._readings.spend(time.thread_time() - began)
        if not before:
            return None
        return sum(max(0.0, seconds - before.get(thread, 0.0)) for thread, seconds in self._running.items())

    def _search(self) -> None:
        """Find the threads, if their number has changed."""
        folder = f"/proc/{self._pid}/task"
        links = os.stat(folder).st_nlink
        if links == self._searched_with:
            return
        present = set(map(int, os.listdir(folder)))
        self._others &= present
        self._threads &= present
        for thread in present - self._others - self._threads:
            if kernel.thread_name(self._pid, thread).startswith(_NAMES):
                self._threads.add(thread)
            elif thread in self._seen:  # a new thread has yet to name itself
                self._others.add(thread)
        self._seen = present
        self._searched_with = links if present == self._others | self._threads else 0
