"""Sample the stacks of this host's ranks for a few seconds, and sum up what each did."""

from __future__ import annotations

import contextlib
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import psutil
from msgspec.structs import replace

from allranks.agent.nccl.client import find_service
from allranks.agent.stacks import dump
from allranks.readers.stacks import access, kernel, loops, places, pyspy
from allranks.readers.stacks.sources import BareFrame, Sources
from allranks.trace.entries.nccl import NcclStatus
from allranks.trace.entries.process import Thread
from allranks.trace.privacy import public_name
from allranks.trace.sightings import Process, Sighting, Start, ThreadPlace, ThreadState
from allranks.verbose import tolerate

SECONDS = 10.0  # a rank that does not move is watched for this long
LONGEST = 60.0  # or, where a wait may end by itself, for this long again
_SHORTEST = 2.0
_INTERVAL = 0.1
_SHORTEST_NAP = 1.0  # seconds; those who sleep for less are polling
_DUMP_SECONDS = 20
_NATIVE_SECONDS = 20  # for all ranks of a host
_NATIVE_ATTEMPTS = 3
_NATIVE_READERS = 2  # each loads the symbols of XLA, and under Slurm that counts against the memory of the job
_STOPPED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)

_Stack = tuple[BareFrame, ...]  # innermost first
_Natives = dict[_Stack, list[str]]  # by Python stack, the native functions inside its innermost frame


def watch(processes: Sequence[Process], seconds: float) -> list[Sighting]:
    """Watch the processes for `seconds`, or until all have moved.

    Only if one has not are they paused, briefly, for their native stacks.
    """
    access.require_py_spy()
    for process in processes:
        access.require_access(process.pid)
    watches = [_ProcessWatch(process) for process in processes]
    # NCCL is asked meanwhile, and not later: it would report a rank that is paused for its native stack.
    has_sampled = threading.Event()
    with ThreadPoolExecutor(1) as asker:
        asker.submit(_ask_nccl, watches, lambda: has_sampled.wait(seconds / 2))
        try:
            elapsed = _sample(watches, seconds)
        finally:
            has_sampled.set()
        for each in watches:
            each.usage.measure()

    of_peers: _Natives = {}
    if elapsed >= seconds:
        _read_native_stacks(watches)
        for each in watches:
            of_peers.update(each.natives)
    return [each.sighting(of_peers, seconds=elapsed) for each in watches]


def _sample(watches: Sequence[_ProcessWatch], seconds: float) -> float:
    """Sample all processes in rounds, and return for how long."""
    with ThreadPoolExecutor() as pool:
        list(pool.map(_ProcessWatch.sample, watches))
        began = time.monotonic()
        while (elapsed := time.monotonic() - began) < seconds:
            if elapsed > _SHORTEST and all(each.has_moved for each in watches):
                break
            time.sleep(_INTERVAL)
            list(pool.map(_ProcessWatch.sample, watches))
    return elapsed


def _ask_nccl(watches: Sequence[_ProcessWatch], pause: Callable[[], object]) -> None:
    """Ask the RAS service of one process, which answers for the whole job."""
    for each in watches:
        if each.ras and not each.is_stopped:
            each.nccl = each.ras.status(pause)
            return


def _read_native_stacks(watches: Sequence[_ProcessWatch]) -> None:
    """Read one rank from each place, and then the rest, for which there may be no time."""
    deadline = time.monotonic() + _NATIVE_SECONDS

    def read(each: _ProcessWatch) -> None:
        if time.monotonic() < deadline:
            each.read_native_stacks()

    readable = [each for each in watches if each.can_be_paused]
    one_per_place = {each.usual_stacks: each for each in readable}
    with ThreadPoolExecutor(_NATIVE_READERS) as pool:
        list(pool.map(read, dict.fromkeys([*one_per_place.values(), *readable])))


@dataclass
class _Track:
    """One thread through the samples."""

    id: int  # as this host knows it
    name: str
    main: bool
    stacks: Counter[_Stack] = field(default_factory=Counter)
    variables: set[int] = field(default_factory=set)  # a hash for each state of its locals
    switches: set[int | None] = field(default_factory=set)  # each count of `kernel.switches`
    outlived_python: bool = False  # the interpreter was gone in a later sample
    naps: bool = False  # it was in a sleep whose end a second watch would see

    @property
    def moved(self) -> bool:
        if self.outlived_python:
            return True
        return len(self.stacks) > 1 or len(self.variables) > 1

    @property
    def ran(self) -> bool:
        return None in self.switches or len(self.switches) > 1

    @property
    def usual_stack(self) -> _Stack:
        """The most common of its whole stacks. One that changed while it was read may lack its outer frames."""
        outermost = max(self.stacks, key=len)[-1]
        return next(stack for stack, _ in self.stacks.most_common() if stack[-1].file == outermost.file)

    @property
    def awaits_a_thread(self) -> bool:
        if self.moved:
            return False
        return places.awaits_a_thread(self.usual_stack)

    @property
    def is_idle_worker(self) -> bool:
        return "futures/thread.py" in self.usual_stack[0].file


class _ProcessWatch:
    def __init__(self, process: Process) -> None:
        self.process = process
        self.natives: _Natives = {}
        self.usage = kernel.Usage(process.pid)
        self.ras = find_service(process.pid, kernel.own_pid(process.pid))
        self.nccl: NcclStatus | None = None
        self._tracks: dict[int, _Track] = {}  # of the threads in the latest sample, by their ids
        self._ended = False
        self._stopped = True  # in every sample
        self._failure = ""
        self._start: Start | None = None
        self._host_ids: dict[int, int] = {}
        self._sources = Sources(process)

    @property
    def has_moved(self) -> bool:
        if self._ended:
            return True
        return bool(self._tracks) and all(track.moved for track in self._leading_tracks())

    @property
    def is_stopped(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self.process.pid).status() in _STOPPED
        return True

    @property
    def can_be_paused(self) -> bool:
        if self._ended or self._stopped:
            return False
        return bool(self._tracks)

    @property
    def usual_stacks(self) -> frozenset[_Stack]:
        return frozenset(track.usual_stack for track in self._leading_tracks())

    def sample(self) -> None:
        """Read the Python stacks once, without pausing the process."""
        pid = self.process.pid
        try:
            status = psutil.Process(pid).status()
            self._ended |= status == psutil.STATUS_ZOMBIE
            self._stopped &= status in _STOPPED
            if not self._ended:
                self._add(dump(pid, "--nonblocking", "--locals", seconds=_DUMP_SECONDS))
        except psutil.NoSuchProcess:
            self._ended = True
        except (OSError, ValueError, subprocess.SubprocessError) as error:  # as when a stack changes while it is read
            self._failure = str(error).partition("\n")[0].removeprefix("Error: ")
            if "Permission Denied" in self._failure:
                raise access.forbidden(pid) from None
            for track in self._tracks.values():
                track.outlived_python |= self._has_left_python()

    def _has_left_python(self) -> bool:
        return "Failed to find a python interpreter" in self._failure

    def _add(self, threads: list[pyspy.Dumped]) -> None:
        pid, tracks = self.process.pid, {}
        for thread in threads:
            frames = thread["frames"]
            if not frames:
                continue
            track = self._track_of(thread, is_alone=len(threads) == 1)
            tracks[track.id] = track
            track.stacks[pyspy.locations(frames)] += 1
            track.variables.add(pyspy.hash_of_locals(frames))
            track.switches.add(kernel.switches(pid, track.id))
            track.naps |= _SHORTEST_NAP < kernel.sleep_left(pid, track.id) < LONGEST
            if self._start is None:
                self._start = pyspy.start_in(frames[0])
        if tracks:
            self._tracks = tracks

    def _track_of(self, thread: pyspy.Dumped, *, is_alone: bool) -> _Track:
        tid = self._thread_id(thread)
        if tid in self._tracks:
            return self._tracks[tid]
        name = thread["thread_name"] or ""
        is_main = is_alone or tid == self.process.pid or name == "MainThread"
        return _Track(tid, public_name(name), is_main)

    def _thread_id(self, thread: pyspy.Dumped) -> int:
        """Return a thread's id on this host. py-spy gives Python's, which may be a container's."""
        own = int(thread["os_thread_id"] or thread["thread_id"])
        if own not in self._host_ids:
            self._host_ids = {own: own} | self._host_ids | kernel.host_thread_ids(self.process.pid)
        return self._host_ids[own]

    def _leading_tracks(self) -> list[_Track]:
        """Return the main thread or, while that only waits for others that run the user's code, those."""
        tracks = list(self._tracks.values())
        main = next((track for track in tracks if track.main), tracks[-1])
        if not main.awaits_a_thread:
            return [main]
        workers = [track for track in tracks if track is not main and not track.is_idle_worker]
        return workers or [main]

    def read_native_stacks(self) -> None:
        """Pause the process for its native stacks. py-spy may fail to unwind it, so this tries a few times."""
        with tolerate("read a native stack", OSError, ValueError, subprocess.SubprocessError):
            for _ in range(_NATIVE_ATTEMPTS):
                for thread in dump(self.process.pid, "--native", seconds=_DUMP_SECONDS):
                    self._add_native(thread)
                if all(track.moved or track.usual_stack in self.natives for track in self._leading_tracks()):
                    return

    def _add_native(self, thread: pyspy.Dumped) -> None:
        track = self._tracks.get(self._thread_id(thread))
        if track is None:
            return
        python, native = pyspy.split_native(thread["frames"])
        if track.ran and pyspy.may_be_cut(native):
            return
        names = [pyspy.native_name(frame) for frame in native]
        self.natives[pyspy.locations(python)] = names or ["Python"]

    def sighting(self, of_peers: _Natives, seconds: float) -> Sighting:
        """Sum up the samples. `of_peers` stands in where the process's own native stack was not read."""
        seen = Sighting(self.process, seconds, stopped=self._stopped and not self._ended, ended=self._ended)
        if self.ras:
            seen = replace(seen, nccl_process=self.ras.identity, nccl=self.nccl)
        if not self._tracks:
            return self._without_stacks(seen)

        options = [(track, self._place_of(track.usual_stack, of_peers)) for track in self._leading_tracks()]
        track, place = max(options, key=lambda option: (option[1].state.is_wait, option[0].moved))
        stacks = list(track.stacks)
        if track.moved:
            stacks += self.natives
        passed = frozenset(self._place_of(stack, of_peers).state for stack in stacks)
        seen = replace(seen, place=place, passed=passed, moved=track.moved, ran=track.ran, start=self._start)
        return self._with_threads(self._with_work(seen, track, place))

    def _without_stacks(self, seen: Sighting) -> Sighting:
        # mpi4py calls MPI_Finalize when the interpreter is already gone.
        has_no_interpreter = self._has_left_python() or not self._failure
        if self.process.has_mpi and has_no_interpreter:
            return replace(seen, place=places.IN_MPI_FINALIZE)
        return replace(seen, failure=self._failure or "it runs no Python code")

    def _place_of(self, stack: _Stack, of_peers: _Natives) -> ThreadPlace:
        native = self.natives.get(stack, of_peers.get(stack, []))
        frames = self._sources.frames(stack)
        place = places.place_of(frames, native, self._sources.texts, has_mpi=self.process.has_mpi)
        if place.native and stack not in self.natives:
            return replace(place, what=f"probably {place.what}", native=())
        return place

    def _with_work(self, seen: Sighting, track: _Track, place: ThreadPlace) -> Sighting:
        """Add the signs that the process is at work, although it may stay at one line."""
        if place.state is ThreadState.DEVICE:
            if kernel.has_accelerator(self.process.pid):  # its driver spins, whether the device works or waits
                seen = replace(seen, awaits_accelerator=True)
            elif self.usage.is_busy and not track.moved:
                # gloo sleeps while it waits. MPI spins, and py-spy does not see the threads on which mpi4jax calls it.
                place = replace(place, state=ThreadState.COMPUTING, what="runs a compiled program")
                seen = replace(seen, place=place, may_spin=self.process.has_mpi)

        busy = self.usage.is_busy and not place.state.is_wait
        return replace(
            seen,
            may_loop=track.ran and loops.may_loop_unseen(place.frames, self._sources.texts),
            busy=busy,
            computes=busy and self._computes(track, place, seen.passed),
            may_go_on=self._may_go_on(track, place),
        )

    def _computes(self, track: _Track, place: ThreadPlace, passed: frozenset[ThreadState]) -> bool:
        """Whether a busy process works on what its peers may wait for. XLA does so on threads of its own."""
        if place.state is not ThreadState.HOST:
            return place.state in (ThreadState.COMPILING, ThreadState.COMPUTING)
        by_source = places.place_of(place.frames, [], self._sources.texts, has_mpi=self.process.has_mpi)
        if ThreadState.POLLING in {*passed, by_source.state}:
            return False
        return self.usage.is_thread_busy(track.id)

    def _may_go_on(self, track: _Track, place: ThreadPlace) -> bool:
        if any(each.naps for each in self._tracks.values()):
            return True
        if place.state.is_wait:
            return False
        if track.moved and loops.is_in_for_loop(place.frames, self._sources.texts):
            return True
        return self.usage.has_any_work

    def _with_threads(self, seen: Sighting) -> Sighting:
        """Add the usual stack of each thread, and the user's files in them."""
        threads, sources = [], {}
        for track in self._tracks.values():
            frames = self._sources.frames(track.usual_stack)
            threads.append(Thread(track.name, track.main, frames))
            for frame in frames:
                if frame.user:
                    sources[frame.file] = self._sources.texts[frame.file]
        edited = tuple(file for file in sorted(sources) if self._sources.is_edited(file))
        return replace(seen, threads=tuple(threads), sources=sources, edited=edited)
