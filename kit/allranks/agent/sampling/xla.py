"""How much CPU time XLA's own threads take. On the CPU backend they are the devices."""

from __future__ import annotations

import contextlib
import os
import time

from allranks.agent.sampling import kernel
from allranks.agent.sampling.pace import Allowance

_NAMES = (b"tf_XLAEigen", b"tf_XLAExecute", b"tf_XLAPjRtCpu", b"tf_XLATfrtCpu")  # those that compile have other names
_SHARE = 0.0005  # of a core, at most
_LEAST_PAUSE = 0.25


class XlaThreads:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._readings = Allowance(_SHARE, least_pause=_LEAST_PAUSE)
        self._running: dict[int, float] = {}  # by thread, as of the last reading
        self._others: set[int] = set()
        self._seen: set[int] = set()

    def new_seconds(self) -> float | None:
        """Return their CPU time since the last answer. None if it is too early, or there are no such threads."""
        if not self._readings.is_due:
            return None
        began = time.thread_time()
        before = self._running
        self._running = {thread: kernel.running_seconds(self._pid, thread) for thread in self._threads()}
        self._readings.spend(time.thread_time() - began)
        if not before:
            return None
        return sum(max(0.0, seconds - before.get(thread, 0.0)) for thread, seconds in self._running.items())

    def _threads(self) -> list[int]:
        present: set[int] = set()
        with contextlib.suppress(OSError):  # the process has ended, or there is no /proc
            present = set(map(int, os.listdir(f"/proc/{self._pid}/task")))
        self._others &= present
        own = []
        for thread in present - self._others:
            if thread in self._running or kernel.thread_name(self._pid, thread).startswith(_NAMES):
                own.append(thread)
            elif thread in self._seen:  # a new thread has yet to name itself
                self._others.add(thread)
        self._seen = present
        return own
