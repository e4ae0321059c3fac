"""Take samples of one rank, in a thread of its agent."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Mapping

from allranks.agent import cgroups, stacks
from allranks.agent.sampling import kernel
from allranks.agent.sampling.awaited import AwaitedThreads
from allranks.agent.sampling.calls import LatestCalls, recorded_id
from allranks.agent.sampling.kernel import RunState
from allranks.agent.sampling.pace import Pace
from allranks.agent.sampling.python import Places, PythonThread, RemotePython
from allranks.agent.sampling.samples import Sample, SampleFeed, SleepsOn, essential_frames
from allranks.agent.sampling.starvation import Starvation
from allranks.agent.sampling.xla import XlaThreads
from allranks.protocol import vitals
from allranks.protocol.vitals import Vitals, read_vitals
from allranks.rank.probes import frames
from allranks.trace.entries.base import Frame, innermost_of_user
from allranks.trace.entries.process import Thread
from allranks.trace.entries.timing import Spent
from allranks.verbose import tolerate

_BETWEEN_CELLS_SECONDS = 0.1
_SUSPENDED_SECONDS = 1.0  # by which a sample must be late for the whole job to count as suspended
_AFTER_ERROR_SECONDS = 1.0
_CHOICE_SECONDS = 0.1  # between two choices of the thread to follow
_SPENT_IN_STATE = {
    RunState.RUNNABLE: Spent.COMPUTING,
    RunState.ASLEEP: Spent.WAITING,
    RunState.UNKNOWN: Spent.UNKNOWN,
}
_RUNTIMES = {
    "mpi": ("/mpi4py/", "/mpi4jax/", f"{frames.PACKAGE}rank/probes/mpi/"),
    "jax": ("/jax/_src/", "/jax/experimental/", f"{frames.PACKAGE}rank/probes/jax/", f"{frames.PACKAGE}guard/"),
}


class Sampler:
    """Samples a rank while it runs a cell.

    Args:
        pid: The rank's process.
        fds: The descriptors of its trace and its vitals, by name.
        sources: Those of the user's code, from its trace.
    """

    def __init__(self, pid: int, fds: Mapping[str, int], sources: stacks.UsersSources) -> None:
        self._pid, self._vitals, self._sources = pid, fds[vitals.FILE], sources
        self._calls = LatestCalls(fds)
        self._feeds: list[SampleFeed] = []
        self._python: RemotePython | None = None
        self._awaited: AwaitedThreads | None = None
        self._xla = XlaThreads(pid)
        self._followed: _FollowedThread | None = None
        self._chosen_at = 0.0

    def subscribe(self) -> SampleFeed:
        """Return a feed that gets every sample from now on."""
        feed = SampleFeed()
        self._feeds.append(feed)
        return feed

    def place_now(self) -> Frame | None:
        """Return the user's line that the rank is running, if that can be read. Any thread may ask, in microseconds.

        It is the main thread's line, unless that sleeps while the thread that last had the GIL runs the user's code.
        A thread that sleeps has no such line, unless it waits for a library's threads, which then work for that line.
        """
        python, followed = self._python, self._followed
        if python is None or followed is None:
            return None
        threads = [followed.thread]
        if followed.kernel.state() is not RunState.RUNNABLE:
            latest = python.gil_holder(or_latest=True)
            if latest and kernel.KernelThread(self._pid, latest.native_id).state() is RunState.RUNNABLE:
                threads.insert(0, latest)
            elif followed.kernel.wait(python) not in (SleepsOn.NATIVE, None):
                return None
        for thread in threads:
            if frame := innermost_of_user(stacks.describe_sample(python.places(thread))):
                return frame
        return None

    def start(self) -> None:
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        while True:
            pause = _AFTER_ERROR_SECONDS
            with tolerate("sample the rank", Exception):  # one odd sample must not be the last of a week's job
                while (now := read_vitals(self._vitals)).thread:
                    self._sample_cell(now)
                pause = _BETWEEN_CELLS_SECONDS
            time.sleep(pause)

    def _sample_cell(self, at_start: Vitals) -> None:
        """Return when the cell is over, or has another main thread."""
        self.begin_cell(at_start)
        pace = Pace()
        sampled_at, cpu_time = time.monotonic(), time.thread_time()
        while True:
            pause = pace.pause()
            time.sleep(pause)
            now = read_vitals(self._vitals)
            if (now.cell, now.thread) != (at_start.cell, at_start.thread):
                return
            before, sampled_at = sampled_at, time.monotonic()
            seconds = sampled_at - before
            if seconds > pause + _SUSPENDED_SECONDS:
                seconds = pause
            seconds = pace.advance(seconds, self._calls.count(), is_compiling=bool(now.compiling))
            if sample := self.sample(now, seconds):
                for feed in self._feeds:
                    feed.add(sample)
            before, cpu_time = cpu_time, time.thread_time()
            pace.note_cost(cpu_time - before)

    def begin_cell(self, now: Vitals) -> None:
        self._followed = None
        self._xla = XlaThreads(self._pid)
        stacks.describe_sample.cache_clear()  # a test's files may have been claimed for the user
        if self._python is None:  # only now is it sure that the rank has allowed it
            with tolerate("read the rank's memory", OSError, ValueError):
                self._python = RemotePython(self._pid, now.code_type, now.thread_state)
        if self._python:
            self._python.forget_code()
            self._awaited = self._awaited or AwaitedThreads(self._pid, self._python)

    def sample(self, now: Vitals, seconds: float) -> Sample | None:
        """Look at the rank. Returns None if the thread has ended."""
        followed = self._thread_to_follow(now)
        thread, python = followed.thread, self._python
        # These are read in one go, so that they show the same moment.
        moment, state = time.time_ns(), followed.kernel.state()
        if state is RunState.ENDED:
            self._followed = None
            return None
        places: Places = ()
        wait = None
        if python:
            places = python.places(thread)
            if state is RunState.ASLEEP:
                wait = followed.kernel.wait(python)
        is_in_launch = self._calls.is_in_launch(thread.ident)
        runtime = "mpi" if self._calls.is_in_mpi(thread.ident) else _runtime_of(places)

        self._sources.catch_up()
        followed.starvation.update(followed.kernel.cpu_times().ready)
        return Sample(
            time=moment,
            seconds=seconds,
            cell=now.cell,
            spent=self._spent(followed, now, state, wait, seconds),
            frames=essential_frames(stacks.describe_sample(places)),
            runtime=runtime,
            wait=wait,
            awaited=self._awaited_thread(thread, wait, places, runtime),
            is_in_launch=is_in_launch,
            is_stopped=state is RunState.STOPPED,
            device_seconds=self._xla.new_seconds(),
        )

    def _thread_to_follow(self, now: Vitals) -> _FollowedThread:
        """That is the main thread, unless it leaves all calls to another, as a script that starts one and joins it."""
        if self._followed and time.monotonic() - self._chosen_at < _CHOICE_SECONDS:
            return self._followed
        self._chosen_at = time.monotonic()
        chosen = PythonThread(now.thread, now.native_thread, now.thread_state)
        caller = self._calls.sole_caller()
        if self._python and caller is not None and caller != recorded_id(now.thread):
            if self._followed and recorded_id(self._followed.thread.ident) == caller:
                return self._followed
            for thread in self._python.threads(now.thread_state):
                if recorded_id(thread.ident) == caller:
                    chosen = thread
        if self._followed is None or self._followed.thread != chosen:
            self._followed = _FollowedThread(self._pid, chosen)
        return self._followed

    def _spent(
        self, followed: _FollowedThread, now: Vitals, state: RunState, wait: SleepsOn | None, seconds: float
    ) -> Spent:
        if state is RunState.STOPPED:
            return Spent.DESCHEDULED
        if state is RunState.RUNNABLE and (starved := followed.starvation.of_runnable_sample(seconds)):
            return starved
        if now.is_collecting and self._is_held_by_collection(followed.thread, state, wait):
            return Spent.COLLECTING
        if now.compiling == followed.thread.ident:
            return Spent.COMPILING
        return _SPENT_IN_STATE[state]

    def _is_held_by_collection(self, thread: PythonThread, state: RunState, wait: SleepsOn | None) -> bool:
        """Whether a collection holds the thread up. One in another thread does not while this one needs no GIL."""
        if self._python is None:
            return state in (RunState.RUNNABLE, RunState.UNKNOWN)
        return wait is SleepsOn.GIL or self._python.gil_holder() == thread

    def _awaited_thread(
        self, thread: PythonThread, wait: SleepsOn | None, places: Places, runtime: str
    ) -> Thread | None:
        if self._python is None or self._awaited is None:
            return None
        if wait is SleepsOn.LOCK and not runtime:  # there it would be for a device or a peer
            return self._awaited.at_lock(thread, places)
        if wait is SleepsOn.GIL and (holder := self._python.gil_holder()) and holder != thread:
            return self._awaited.describe(holder)
        return None


class _FollowedThread:
    def __init__(self, pid: int, thread: PythonThread) -> None:
        self.thread = thread
        self.kernel = kernel.KernelThread(pid, thread.native_id)
        self.starvation = Starvation(cgroups.folders("cpu"))


def _runtime_of(places: Places) -> str:
    """Return the runtime that the frames below the user's innermost one are in."""
    for file, _, function in places:
        if frames.is_users_function(file, function):
            break
        if runtime := _runtime_of_file(file):
            return runtime
    return ""


@functools.lru_cache(maxsize=4096)
def _runtime_of_file(file: str) -> str:
    for runtime, folders in _RUNTIMES.items():
        if any(folder in file for folder in folders):
            return runtime
    return ""
