"""Sample the stacks of this host's ranks for a few seconds, and sum up what each did."""

from __future__ import annotations

import os
import re
import subprocess
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import psutil
from msgspec.structs import replace

from allranks.agent.stacks import dump
from allranks.ranges import MAX_RANKS
from allranks.readers.stacks import access, motion, places, usage
from allranks.readers.stacks.sightings import Doing, Place, Process, Sighting, Start
from allranks.readers.stacks.sources import Location, Sources
from allranks.trace.entries import Thread
from allranks.trace.privacy import public_name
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
_LIBC = re.compile(r"/lib(c|pthread)[.-]|vdso|^$")
_SLEEPS = re.compile(r"sleep|poll|select")
_AWAITS_A_THREAD = re.compile(r"/threading\.py:(join|_shutdown)$|/concurrent/futures/")

Dump = list[dict[str, Any]]  # py-spy's threads
Natives = dict[tuple[Location, ...], list[str]]  # by Python stack, the native functions inside its innermost frame


def watch(processes: Sequence[Process], seconds: float) -> list[Sighting]:
    """Ends early once all ranks have moved. Only a host on which one has not is paused for its native stacks."""
    access.require_py_spy()
    for process in processes:
        access.require_access(process.pid)
    watches = [_Watch(process) for process in processes]
    with ThreadPoolExecutor() as pool:
        list(pool.map(_Watch.sample, watches))
        began = time.monotonic()
        while (elapsed := time.monotonic() - began) < seconds:
            if elapsed > _SHORTEST and all(each.ended or each.has_moved for each in watches):
                break
            time.sleep(_INTERVAL)
            list(pool.map(_Watch.sample, watches))
    for each in watches:
        each.usage.measure()
    if elapsed < seconds:
        return [each.sighting({}, seconds=elapsed) for each in watches]

    deadline = time.monotonic() + _NATIVE_SECONDS
    with ThreadPoolExecutor(_NATIVE_READERS) as pool:
        list(pool.map(lambda each: time.monotonic() < deadline and each.read_native_stacks(), _variety_first(watches)))
    of_peers = {stack: native for each in watches for stack, native in each.natives.items()}
    return [each.sighting(of_peers, seconds=elapsed) for each in watches]


def _variety_first(watches: Sequence[_Watch]) -> list[_Watch]:
    """One rank from each place, and then the rest, for which there may be no time."""
    readable = [each for each in watches if each.tracks and not (each.ended or each.stopped)]
    first = {each.usual_stacks: each for each in readable}.values()
    return list(dict.fromkeys([*first, *readable]))


@dataclass
class _Track:
    """One thread through the samples."""

    id: int  # as this host knows it
    name: str
    main: bool
    stacks: Counter[tuple[Location, ...]] = field(default_factory=Counter)
    variables: set[int] = field(default_factory=set)  # a hash for each state of its locals
    ran: bool = False
    ran_python: bool = False
    naps: bool = False  # it was in a sleep whose end a second watch would see
    ran_among_others: int = 0  # how often Python ran, on this thread or on another

    @property
    def moved(self) -> bool:
        return self.ran_python or len(self.stacks) > 1 or len(self.variables) > 1

    @property
    def usual_stack(self) -> tuple[Location, ...]:
        """A stack that changed while it was read may lack its outer frames."""
        outermost_file, _, _ = max(self.stacks, key=len)[-1]
        return next(stack for stack, _ in self.stacks.most_common() if stack[-1][0] == outermost_file)


class _Watch:
    def __init__(self, process: Process) -> None:
        self.process = process
        self.tracks: dict[int, _Track] = {}  # of the threads in the latest sample, by their ids
        self.natives: Natives = {}
        self.ended = False
        self.stopped = True  # in every sample
        self.usage = usage.Usage(process.pid)
        self._failure = ""
        self._start: Start | None = None
        self._host_ids: dict[int, int] = {}
        self._data: list[motion.Mapping] = []
        self._checksum: int | None = None
        self._switches: dict[int, int | None] = {}
        self._sources = Sources(process)

    @property
    def has_moved(self) -> bool:
        return bool(self.tracks) and all(track.moved for track in self._leading_tracks())

    @property
    def usual_stacks(self) -> frozenset[tuple[Location, ...]]:
        return frozenset(track.usual_stack for track in self._leading_tracks())

    def sample(self) -> None:
        pid = self.process.pid
        try:
            status = psutil.Process(pid).status()
            self.ended |= status == psutil.STATUS_ZOMBIE
            self.stopped &= status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
            if not self.ended:
                self._add(dump(pid, "--nonblocking", "--locals", seconds=_DUMP_SECONDS))
                self._compare_memory()
        except psutil.NoSuchProcess:
            self.ended = True
        except (OSError, ValueError, subprocess.SubprocessError) as error:  # as when a stack changes while it is read
            self._failure = str(error).partition("\n")[0].removeprefix("Error: ")
            if "Permission Denied" in self._failure:
                raise access.forbidden(pid) from None
            for track in self.tracks.values():
                track.ran_python |= self._has_left_python()

    def _has_left_python(self) -> bool:
        return "Failed to find a python interpreter" in self._failure

    def _add(self, threads: Dump) -> None:
        tracks = {}
        for thread in filter(lambda thread: thread["frames"], threads):
            tid = self._thread_id(thread)
            is_main = tid == self.process.pid or thread["thread_name"] == "MainThread" or len(threads) == 1
            track = tracks[tid] = self.tracks.get(tid) or _Track(tid, public_name(thread["thread_name"] or ""), is_main)
            track.stacks[_locations(thread["frames"])] += 1
            track.variables.add(_hash_of_locals(thread["frames"]))
            track.naps |= _SHORTEST_NAP < usage.sleep_left(self.process.pid, tid) < LONGEST
            self._start = self._start or _start(thread["frames"][0])
        self.tracks = tracks or self.tracks

    def _thread_id(self, thread: dict[str, Any]) -> int:
        """py-spy gives the id that Python has stored, which in a container is the container's."""
        own = int(thread["os_thread_id"] or thread["thread_id"])
        if own not in self._host_ids:
            self._host_ids = {own: own} | self._host_ids | motion.host_thread_ids(self.process.pid)
        return self._host_ids[own]

    def _compare_memory(self) -> None:
        """A change in the interpreter's data shows that a thread ran Python, if no other ran at all."""
        pid = self.process.pid
        self._data = self._data or motion.interpreter_data(pid)
        before = {tid: motion.switches(pid, tid) for tid in self.tracks}
        checksum = motion.checksum(pid, self._data)
        after = {tid: motion.switches(pid, tid) for tid in self.tracks}
        if self._switches.keys() == after.keys():
            ran = [self.tracks[tid] for tid, count in after.items() if count is None or count != self._switches[tid]]
            for track in ran:
                track.ran = True
                if checksum != self._checksum and len(ran) == 1:
                    track.ran_python = True
                elif checksum != self._checksum:
                    track.ran_among_others += 1
        self._checksum, self._switches = checksum, before

    def _leading_tracks(self) -> list[_Track]:
        """The main thread or, while that only waits for others that run the user's code, those."""
        tracks = list(self.tracks.values())
        main = next((track for track in tracks if track.main), tracks[-1])
        inner = [f"{file}:{function}" for file, _, function in main.usual_stack[:3]]
        if main.moved or not any(map(_AWAITS_A_THREAD.search, inner)):
            return [main]
        return [t for t in tracks if t is not main and "futures/thread.py" not in t.usual_stack[0][0]] or [main]

    def read_native_stacks(self) -> None:
        """This pauses the process. py-spy may fail to unwind it, or stop short in a thread that was running."""
        with tolerate("read a native stack", OSError, ValueError, subprocess.SubprocessError):
            for _ in range(_NATIVE_ATTEMPTS):
                for thread in dump(self.process.pid, "--native", seconds=_DUMP_SECONDS):
                    self._add_native(thread)
                if all(track.moved or track.usual_stack in self.natives for track in self._leading_tracks()):
                    return

    def _add_native(self, thread: dict[str, Any]) -> None:
        frames = thread["frames"]
        python = [frame for frame in frames if not frame["module"] and frame["filename"] != "?"]
        inner = frames[: frames.index(python[0])] if python else []
        track = self.tracks.get(self._thread_id(thread))
        only_libc = inner and all(_LIBC.search(frame["module"] or "") for frame in inner)
        may_be_cut = only_libc and not any(_SLEEPS.search(frame["name"]) for frame in inner)
        if track and not (track.ran and may_be_cut):
            self.natives[_locations(python)] = [_native_name(frame) for frame in inner] or ["Python"]

    def sighting(self, of_peers: Natives, seconds: float) -> Sighting:
        """`of_peers` stands in where the process's own native stack was not read."""
        seen = Sighting(self.process, seconds, stopped=self.stopped and not self.ended, ended=self.ended)
        if not self.tracks:
            # mpi4py calls MPI_Finalize when the interpreter is already gone.
            if self.process.has_mpi and (self._has_left_python() or not self._failure):
                return replace(seen, place=places.IN_MPI_FINALIZE)
            return replace(seen, failure=self._failure or "it runs no Python code")

        def place_of(stack: tuple[Location, ...]) -> Place:
            native = self.natives.get(stack) or of_peers.get(stack, [])
            place = places.place_of(
                self._sources.frames(stack), native, self._sources.texts, has_mpi=self.process.has_mpi
            )
            if stack not in self.natives and place.native:
                return replace(place, what=f"probably {place.what}", native=())
            return place

        options = [(track, place_of(track.usual_stack)) for track in self._leading_tracks()]
        track, place = max(options, key=lambda option: (option[1].doing.is_wait, option[0].moved))
        passed = {place_of(stack).doing for stack in [*track.stacks, *(self.natives if track.moved else ())]}
        busy = self.usage.is_busy
        if busy and place.doing is Doing.DEVICE and not track.moved:
            busy = not motion.only_polls(self.process.pid)
            place = replace(place, doing=Doing.COMPUTING, what="runs a compiled program") if busy else place
        threads = tuple(Thread(t.name, t.main, self._sources.frames(t.usual_stack)) for t in self.tracks.values())
        files = {frame.file for thread in threads for frame in thread.frames if frame.user}
        return replace(
            seen,
            place=place,
            passed=frozenset(passed),
            moved=track.moved,
            ran=track.ran,
            # Once is no pattern: a progress bar's monitor wakes that often.
            may_loop=track.ran
            and places.may_loop_unseen(place.frames, self._sources.texts, track.ran_among_others > 1),
            busy=busy and not place.doing.is_wait,
            computes=busy and self._computes(track, place, passed),
            awaits_accelerator=place.doing is Doing.DEVICE and usage.has_accelerator(self.process.pid),
            may_go_on=self._may_go_on(track, place),
            start=self._start,
            threads=threads,
            sources={file: self._sources.texts[file] for file in files},
            edited=tuple(filter(self._sources.is_edited, sorted(files))),
        )

    def _computes(self, track: _Track, place: Place, passed: set[Doing]) -> bool:
        """Of a busy process. XLA compiles and computes on threads of its own."""
        if place.doing is Doing.HOST:
            by_source = places.place_of(place.frames, [], self._sources.texts, has_mpi=self.process.has_mpi)
            return self.usage.is_thread_busy(track.id) and Doing.POLLING not in {*passed, by_source.doing}
        return place.doing in (Doing.COMPILING, Doing.COMPUTING)

    def _may_go_on(self, track: _Track, place: Place) -> bool:
        if any(each.naps for each in self.tracks.values()):
            return True
        counts = track.moved and places.is_in_for_loop(place.frames, self._sources.texts)
        return (counts or self.usage.has_any_work) and not place.doing.is_wait


def _locations(frames: Dump) -> tuple[Location, ...]:
    """Some versions of py-spy put the class before a method's name."""
    return tuple((frame["filename"], frame["line"], frame["name"].rpartition(".")[2]) for frame in frames)


def _native_name(frame: dict[str, Any]) -> str:
    """The function or, for a bare address, its library."""
    return str(os.path.basename(frame["filename"]) if frame["name"].startswith("0x") else frame["name"])


def _hash_of_locals(frames: Dump) -> int:
    """What a list or another container holds does not count, since other threads may change that."""
    variables = [variable for frame in frames for variable in frame["locals"] or ()]
    return hash(tuple((each["addr"], _is_number(each["repr"]) and each["repr"]) for each in variables))


def _is_number(text: str | None) -> bool:
    return bool(text and text.lstrip("-")[:1].isdigit())


def _start(frame: dict[str, Any]) -> Start | None:
    if not frame["filename"].endswith("/jax/_src/distributed.py"):
        return None
    values = {variable["name"]: variable["repr"] or "" for variable in frame["locals"] or ()}
    size, rank = values.get("num_processes", ""), values.get("process_id", "")
    if size.isdecimal() and rank.isdecimal() and int(rank) < int(size) <= MAX_RANKS:
        return Start(values.get("coordinator_address", "").strip('"'), int(size), int(rank))
    return None
