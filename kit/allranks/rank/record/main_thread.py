"""Which thread of a recorded process counts as its main one, and so whose end is that of the rank's code."""

from __future__ import annotations

import _thread
import threading
from time import time_ns

from allranks.rank.probes.tracer import Tracer
from allranks.rank.record.outcomes import OnEnd, ThreadWatch
from allranks.rank.variables.history import HistoryWriter
from allranks.trace.entries.process import MainThread
from allranks.verbose import tolerate


class MainThreadRole:
    """The role is the script's, until a thread calls `allranks.record`.

    Args:
        tracer: This process's.
        history: It follows the main thread.
        keep_failure: Called first whenever that thread's code is over.
        begin_exit: Called once the script is over too.
    """

    def __init__(self, tracer: Tracer, history: HistoryWriter, keep_failure: OnEnd, begin_exit: OnEnd) -> None:
        self._tracer, self._history = tracer, history
        self._keep_failure, self._begin_exit = keep_failure, begin_exit
        self._threads: ThreadWatch | None = None
        self._lock = threading.RLock()
        self._has_returned = False  # a thread has ended in this role, and no other has taken it since
        self._has_failed = False
        self._is_script_over = False

    def give_to_this_thread(self) -> None:
        if self._threads is None:
            self._threads = ThreadWatch(self._tracer.patches, self._thread_ended)
        self._threads.watch_this_thread()
        recorder = self._tracer.recorder
        with self._lock:
            self._has_returned = self._has_failed = False
            recorder.thread = self._history.thread = threading.get_ident()
            recorder.note(MainThread(time_ns(), recorder.thread))
            recorder.vitals.follow_this_thread(recorder.cell)
            if self._tracer.device_memory:
                self._tracer.device_memory.resume()

    def script_returned(self, error: BaseException | None) -> None:
        if error is None and self._threads and self._threads.is_awaited:
            self._is_script_over = True
            return
        if error and self._has_returned and not self._has_failed:  # it was not the thread's end that mattered
            self.give_to_this_thread()
        if not self._has_returned:
            self._keep_failure(error)
        self._begin_exit(error)

    def _thread_ended(self, error: BaseException | None) -> None:
        self._keep_failure(error)
        if self._is_script_over:
            self._begin_exit(error)
            return
        self._has_returned, self._has_failed = True, error is not None
        self._tracer.returned(error)
        with tolerate("wait for a thread's last launches", RuntimeError):  # the process may have no more threads
            _thread.start_new_thread(self._end_when_idle, ())

    def _end_when_idle(self) -> None:
        """End the cell. The process may live on for long, and then be killed, as a worker of Ray is."""
        if self._tracer.launches:
            self._tracer.launches.completions.drain()
        with self._lock:
            if self._has_returned:
                self._tracer.end()
