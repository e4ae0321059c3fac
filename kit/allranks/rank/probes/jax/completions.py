"""Notice when asynchronous launches finish, without waiting for them or keeping their results alive."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from allranks.rank.probes.jax.witnesses import Witnesses
from allranks.trace.records import Flag, State
from allranks.trace.writing.live import Ring

_POLL_SECONDS = 0.02
_POLLS_PER_SEARCH = 10  # looking at every live array is slow
_POLLS_PER_CHORE = 10  # while launches keep coming, since a larger batch costs far less for each
_ROUTINE_SECONDS = 0.2


@dataclass(slots=True)
class _PendingLaunch:
    serial: int
    thread: int
    source: Witnesses
    witness: list[Any]  # empty if there is none, or it has been lost

    def has_finished(self) -> bool:
        for array in self.witness:
            ready = readiness(array)
            if ready is None:
                self.witness = []
                self.source.note_donation()
            if not ready:
                return False
        return bool(self.witness)


class Completions:
    """Moves the record of each launch from PENDING to DONE, from a thread that polls the launch's witness.

    A launch rarely lacks a witness: its program has no results, or a small one was donated for the first time. Its
    end is then inferred, from a later launch of the same thread or from the devices having nothing left to compute.

    The thread also does what observers can put off. It sleeps as much as it can, since on busy cores each waking
    stalls the collectives in flight.
    """

    def __init__(self, ring: Ring) -> None:
        self._ring = ring
        self._chores: list[Callable[[], bool]] = []
        self._routines: list[Callable[[], bool]] = []
        self._routines_due: float | None = None  # on the monotonic clock
        self.pending: deque[_PendingLaunch] = deque()
        self._lock = threading.RLock()
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()  # far cheaper than an Event
        self._looked_at = 0
        self._closed = False
        self._thread = threading.Thread(target=self._watch, name="allranks completions", daemon=True)
        self._thread.start()

    def add_chore(self, chore: Callable[[], bool]) -> None:
        """Have the thread also call `chore` after each `wake`, until that returns True for done."""
        self._chores.append(chore)

    def add_routine(self, routine: Callable[[], bool]) -> None:
        """Like `add_chore`, for work that is in no hurry: it is done some time after each `remind`."""
        self._routines.append(routine)

    def add(self, serial: int, result: Any, witnesses: Witnesses) -> None:
        """Follow a launch that has just been queued, through one of its results."""
        if self.pending:
            self.look()
        if result is not None and not self.pending and result.is_ready():
            self._ring.advance(serial, State.DONE)
            return
        self._ring.advance(serial, State.PENDING)
        witness = []
        if result is not None:
            witness = witnesses.make(result)
        with self._lock:
            self._looked_at = time.time_ns()
            self.pending.append(_PendingLaunch(serial, threading.get_ident(), witnesses, witness))
        self.wake()

    def wake(self) -> None:
        if self._wakes.empty():
            self._wakes.put(None)

    def remind(self) -> None:
        if self._routines_due is None:
            self._routines_due = time.monotonic() + _ROUTINE_SECONDS
            self.wake()

    def drain(self) -> None:
        """Wait, interruptibly, for all launches."""
        pause = 0.0001
        while not self._poll(search=True):
            time.sleep(pause)
            pause = min(2 * pause, _POLL_SECONDS)

    def abandon(self) -> None:
        """Record all unfinished launches as failed."""
        with self._lock:
            while self.pending:
                self._ring.advance(self.pending.popleft().serial, State.FAILED)

    def close(self) -> None:
        """End the thread, and let go of all witnesses."""
        self._closed = True
        self._wakes.put(None)
        self._thread.join()
        with self._lock:
            self.pending.clear()

    def look(self, *, has_waited: bool = False) -> None:
        """Record the oldest launches that have finished. If the caller `has_waited` for a result, that was just now."""
        with self._lock:
            end = self._likely_end()
            if has_waited:
                end = self._looked_at
            while self.pending and self.pending[0].has_finished():
                self._ring.finish(self.pending.popleft().serial, end)

    def _likely_end(self) -> int:
        """Begin a look, and return when a launch that it finds finished is likely to have ended.

        That is half-way since the look before. The present moment would hide half a poll of each gap between launches.
        """
        before, self._looked_at = self._looked_at, time.time_ns()
        return self._looked_at - max(0, min(self._looked_at - before, int(_POLL_SECONDS * 1e9))) // 2

    def _poll(self, *, search: bool) -> bool:
        """Record what has finished, and return whether all has. `search` allows a look at every live array."""
        with self._lock:
            end = self._likely_end()
            finished: set[int] = set()
            newest: dict[int, int] = {}  # by thread: the last that has finished
            for launch in self.pending:  # each, since launches on other devices need not wait for one that hangs
                if launch.has_finished():
                    finished.add(launch.serial)
                    newest[launch.thread] = launch.serial
            is_idle = False
            if search and any(not launch.witness for launch in self.pending):
                is_idle = _devices_are_idle()
            unfinished: deque[_PendingLaunch] = deque()
            for launch in self.pending:
                if launch.serial in finished:
                    self._ring.finish(launch.serial, end)
                elif launch.witness:
                    unfinished.append(launch)
                elif is_idle or launch.serial < newest.get(launch.thread, 0):
                    self._ring.advance(launch.serial, State.DONE, Flag.INFERRED)
                else:
                    unfinished.append(launch)
            self.pending = unfinished
            return not unfinished

    def _watch(self) -> None:
        polls = 0
        while not self._closed:
            if self._await_wake():
                time.sleep(_POLL_SECONDS)  # in which launches have no thread to wake
                polls += 1
                self._tick(polls)
            if self._routines_due is not None and time.monotonic() >= self._routines_due:
                self._routines_due = None
                if not _do_all(self._routines):
                    self._routines_due = time.monotonic() + _ROUTINE_SECONDS

    def _await_wake(self) -> bool:
        """Return False instead once the routines are due."""
        timeout = None
        if self._routines_due is not None:
            timeout = max(0, self._routines_due - time.monotonic())
        with contextlib.suppress(queue.Empty):
            self._wakes.get(timeout=timeout)
            return True
        return False

    def _tick(self, polls: int) -> None:
        have_finished = not self.pending or self._poll(search=polls % _POLLS_PER_SEARCH == 0)
        if not self._wakes.empty() and polls % _POLLS_PER_CHORE:
            return
        if not _do_all(self._chores) or not have_finished:
            self.wake()


def _do_all(chores: list[Callable[[], bool]]) -> bool:
    """Call each, and return whether all are done."""
    are_done = [chore() for chore in chores]
    return all(are_done)


def _devices_are_idle() -> bool:
    return all(readiness(array) is not False for array in jax.live_arrays())


def readiness(array: Any) -> bool | None:
    """Whether the array has been computed. None if it has been donated or deleted."""
    try:
        if array.is_deleted():
            return None
        return bool(array.is_ready())
    except (RuntimeError, ValueError):
        return None
