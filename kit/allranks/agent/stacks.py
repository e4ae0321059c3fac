"""Read a rank's stacks without its GIL: with py-spy where that may attach, otherwise through faulthandler."""

from __future__ import annotations

import functools
import json
import os
import re
import shutil
import subprocess
import sysconfig
import threading
import time
from collections.abc import Iterable
from typing import Any

from allranks.agent.entries import entries_in
from allranks.protocol.rank import STACK_SIGNAL
from allranks.rank.probes import frames
from allranks.source.structure import position
from allranks.trace import records
from allranks.trace.changes import JournalTail
from allranks.trace.entries.process import Thread
from allranks.trace.privacy import public_name
from allranks.trace.stacks import Frames
from allranks.trace.tables import Source
from allranks.verbose import tolerate

_PYTHON_SECONDS = 3
_NATIVE_SECONDS = 8
_MOST_NATIVE = 6
_COMMUNICATION = re.compile(r"gloo::|nccl|rccl|MPI|Thunk::|Rendezvous|Communicator|cu[A-Z]\w+Synchronize|hip[A-Z]")
_DUMPED_THREAD = re.compile(r"^(?:Current thread|Thread|Stack) (0x[0-9a-f]+)?.*most recent call first\):$", re.M)
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.M)
_DEEPEST = 100

_sources: dict[str, str] = {}


class UsersSources:
    """Follows the sources in a rank's tables. Cells are not files, so a stack can quote their lines only from there."""

    def __init__(self, tables: int) -> None:
        self._tables = JournalTail(records.TABLES, tables)
        self._lock = threading.Lock()

    def catch_up(self) -> None:
        with self._lock:
            if not self._tables.unsent_bytes():
                return
            for source in entries_in(self._tables.changes(), Source):
                add_users_source(source.file, source.text)


def add_users_source(file: str, text: str) -> None:
    """Learn of a file that the rank takes for the user's, wherever it is installed."""
    frames.register_source(file, text)
    if not frames.is_users(file):
        frames.claim(file)
    _sources[file] = text
    describe_sample.cache_clear()


@functools.lru_cache(maxsize=256)
def describe_sample(places: tuple[tuple[str, int, str], ...]) -> Frames:
    """Return the frames of a sampled stack. A job passes through hundreds of libraries' files, which stay unread."""
    return frames.describe(_with_origins(places), quote_libraries=False)


def thread_names(pid: int) -> dict[int, str]:
    """Return the names of a process's threads by Python's ids for them, or none if py-spy cannot read them."""
    dumped = _py_spy(pid, "--nonblocking", seconds=_PYTHON_SECONDS)
    return {thread["thread_id"]: public_name(thread.get("thread_name") or "") for thread in dumped}


def python_stacks(pid: int, dumps: int, main: int | None = None) -> tuple[Thread, ...]:
    """Return the threads of a process. `dumps` is the file to which its faulthandler writes them.

    `main` is the id of the thread that runs the user's code, unless that is the one in which we have called it.
    """
    dumped = _py_spy(pid, "--nonblocking", seconds=_PYTHON_SECONDS)
    if not dumped:  # reading without stopping the process fails now and then, on a stack that is changing
        dumped = _py_spy(pid, "--nonblocking", seconds=_PYTHON_SECONDS)
    if not dumped:
        return parse_dump(_by_signal(pid, dumps), main)
    threads = []
    for thread in dumped:
        places = [(frame["filename"], frame["line"], frame["name"]) for frame in thread["frames"]]
        threads.append(_thread(thread.get("thread_name") or "", places, thread["thread_id"], main))
    return tuple(threads)


def native_stack(pid: int) -> tuple[str, ...]:
    """Return the functions of the communication layer that a thread is in, innermost first."""
    for thread in _py_spy(pid, "--native", seconds=_NATIVE_SECONDS):
        native = [frame["name"] for frame in thread["frames"] if not frame["line"]]
        if functions := communication_layer(native):
            return functions
    return ()


def communication_layer(functions: Iterable[str]) -> tuple[str, ...]:
    """Return the few of a native stack's functions that say how it communicates."""
    communicating = []
    for function in functions:
        name = re.sub(r"[<(].*", "", function)
        if _COMMUNICATION.search(name):
            communicating.append(name)
            # Further out there is only XLA's executor, for which py-spy guesses the nearest exported name.
            if "Thunk::" in name:
                return tuple(dict.fromkeys(communicating))[-_MOST_NATIVE:]
    return tuple(dict.fromkeys(communicating[:_MOST_NATIVE]))


def find_py_spy() -> str | None:
    return shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy")


def dump(pid: int, *flags: str, seconds: float) -> list[dict[str, Any]]:
    """Return the threads as py-spy gives them. If it fails, the SubprocessError has its words."""
    command = [find_py_spy() or "py-spy", "dump", "--json", *flags, "--pid", str(pid)]
    result = subprocess.run(command, capture_output=True, timeout=seconds)
    if result.returncode:
        raise subprocess.SubprocessError(result.stderr.decode(errors="replace").strip())
    return list(json.loads(result.stdout))


def parse_dump(text: str, main: int | None = None) -> tuple[Thread, ...]:
    """Return the threads in faulthandler's output."""
    parts = _DUMPED_THREAD.split(text)
    threads = []
    for thread_id, block in zip(parts[1::2], parts[2::2]):
        places = [(file, int(line), name) for file, line, name in _DUMPED_FRAME.findall(block)]
        threads.append(_thread("", places, int(thread_id or "0", 16), main))
    return tuple(threads)


def _thread(name: str, places: list[tuple[str, int, str]], thread_id: int, main: int | None) -> Thread:
    runs_the_cell = any(file == frames.BOUNDARY for file, _, _ in places) or len(places) >= _DEEPEST
    if main is not None:
        runs_the_cell = thread_id == main
        if name == "MainThread" and not runs_the_cell:  # by that name a verdict would take it for the rank's main one
            name = "main"
    return Thread(public_name(name), runs_the_cell, frames.describe(_with_origins(places))[:_DEEPEST])


def _with_origins(places: Iterable[tuple[str, int, str]]) -> list[tuple[str, int, str]]:
    return [(_origin(file, line, function), line, function) for file, line, function in places]


def _origin(file: str, line: int, function: str) -> str:
    """The file that a pickled function came from, if just one of the user's has such a function on that line."""
    if file != frames.PICKLED:
        return file
    name = function.rpartition(".")[2]
    origins = []
    for origin, text in list(_sources.items()):
        if getattr(position(text, line).scope, "name", None) == name:
            origins.append(origin)
    if len(origins) == 1:
        return origins[0]
    return file


def _py_spy(pid: int, mode: str, seconds: float) -> list[dict[str, Any]]:
    with tolerate("read stacks with py-spy", OSError, ValueError, subprocess.SubprocessError):
        return dump(pid, mode, seconds=seconds)
    return []


def _by_signal(pid: int, dumps: int) -> str:
    start = size = os.fstat(dumps).st_size
    try:
        os.kill(pid, STACK_SIGNAL)
    except OSError:  # it has died
        return ""
    for _ in range(20):
        time.sleep(0.05)
        before, size = size, os.fstat(dumps).st_size
        if start < size == before:
            break
    return os.pread(dumps, size - start, start).decode(errors="replace")
