"""Find the thread that another one waits for."""

from __future__ import annotations

import re
import time

from allranks.agent import stacks
from allranks.agent.sampling import kernel
from allranks.agent.sampling.pace import CpuBudget
from allranks.agent.sampling.python import Places, PythonThread, RemotePython
from allranks.agent.sampling.samples import SleepsOn, essential_frames
from allranks.trace.entries.base import Frame, innermost_of_user
from allranks.trace.entries.process import Thread
from allranks.trace.stacks import Frames, is_plumbing

# Shares of a core, and the seconds that may be spent at once. It takes two waits or more to rule threads out.
_SEARCH_SHARE, _SEARCH_SAVINGS = 0.001, 0.015
_NAMES_SHARE, _NAMES_SAVINGS = 0.001, 0.05
_MOST_ANSWERS = 100
_PROCESSES = "/multiprocessing/"
_SERVING_CELLS = re.compile(r"/(site|dist)-packages/(zmq/|tornado/|decorator\b)")  # in an engine's own threads


class AwaitedThreads:
    """The GIL knows its holder. A lock does not, so the thread that will release it is found by ruling out the others.

    That thread is not idle at a lock itself. It has run since the wait before this one, which it ended or outlived. And
    it is in the user's code or a library's, not only in what passes calls on. If several such threads are in different
    functions, the evidence does not decide.
    """

    def __init__(self, pid: int, python: RemotePython) -> None:
        self._pid, self._python = pid, python
        self._names: dict[PythonThread, str] = {}
        self._searches = CpuBudget(_SEARCH_SHARE, savings=_SEARCH_SAVINGS)
        self._name_readings = CpuBudget(_NAMES_SHARE, savings=_NAMES_SAVINGS)
        # For how long each thread had run at the latest search, and at the last one during an earlier wait.
        self._latest: dict[PythonThread, float] = {}
        self._earlier: dict[PythonThread, float] = {}
        self._answers: dict[Places, Thread | None] = {}  # by where the waiting thread stood

    def describe(self, thread: PythonThread) -> Thread:
        frames = stacks.describe_sample(self._python.places(thread))
        return Thread(self._name(thread), False, essential_frames(frames))

    def at_lock(self, waiter: PythonThread, places: Places) -> Thread | None:
        """Return the thread that `waiter` waits for at these places. Between searches, the last answer holds."""
        if any(_PROCESSES in file for file, _, _ in places[:4]):  # the threads of a pool only pass results on
            return None
        if self._searches.is_due:
            began = time.thread_time()
            if len(self._answers) > _MOST_ANSWERS:
                self._answers.clear()
            self._answers[places] = self._search(waiter)
            self._searches.spend(time.thread_time() - began)
        return self._answers.get(places)

    def _search(self, waiter: PythonThread) -> Thread | None:
        at_work: dict[PythonThread, Frames] = {}
        for thread in self._threads_that_have_run(waiter):
            if kernel.KernelThread(self._pid, thread.native_id).wait(self._python) is SleepsOn.LOCK:
                continue
            frames = stacks.describe_sample(self._python.places(thread))
            if _own_frame(frames):
                at_work[thread] = frames
        if len({_function_of(frames) for frames in at_work.values()}) != 1:
            return None
        thread, frames = at_work.popitem()
        name = "" if at_work else self._name(thread)  # those of a pool all do the same
        return Thread(name, False, essential_frames(frames))

    def _threads_that_have_run(self, waiter: PythonThread) -> list[PythonThread]:
        now = {}
        for thread in self._python.threads(waiter.state):
            now[thread] = kernel.running_seconds(self._pid, thread.native_id)
        if now.get(waiter) != self._latest.get(waiter):  # it has woken since, so this is another wait
            self._earlier = self._latest
        self._latest = now
        return [thread for thread in now if thread != waiter and now[thread] != self._earlier.get(thread)]

    def _name(self, thread: PythonThread) -> str:
        if thread not in self._names and self._name_readings.is_due:
            began = time.monotonic()
            if names := stacks.thread_names(self._pid):
                self._names = {each: names.get(each.ident, "") for each in self._python.threads(thread.state)}
            self._name_readings.spend(time.monotonic() - began)
        return self._names.get(thread, "")


def _own_frame(frames: Frames) -> Frame | None:
    """The innermost frame of the user's or, without one, of a library that does more than pass calls on."""
    if frame := innermost_of_user(frames):
        return frame
    for frame in frames:
        if not (is_plumbing(frame.file) or _SERVING_CELLS.search(frame.file)):
            return frame
    return None


def _function_of(frames: Frames) -> tuple[str, str]:
    frame = _own_frame(frames)
    assert frame
    return frame.file, frame.function
