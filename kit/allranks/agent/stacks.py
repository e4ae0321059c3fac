"""Read a rank's stacks without its GIL: with py-spy where that may attach, otherwise through faulthandler."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sysconfig
import time
from collections.abc import Iterable
from typing import Any

from allranks.agent.spawn import STACK_SIGNAL
from allranks.rank.probes import frames
from allranks.trace.entries import Thread
from allranks.trace.privacy import public_name
from allranks.verbose import tolerate

_NATIVE_SECONDS = 8
_COMMUNICATION = re.compile(r"gloo::|nccl|rccl|MPI|Thunk::|Rendezvous|Communicator|cu[A-Z]\w+Synchronize|hip[A-Z]")
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.M)
_DEEPEST = 100


def python_stacks(pid: int, dumps: int) -> tuple[Thread, ...]:
    # py-spy reads without stopping the process, which now and then fails on a stack that is changing.
    threads = _py_spy(pid, "--nonblocking", seconds=3) or _py_spy(pid, "--nonblocking", seconds=3)
    if not threads:
        return _by_signal(pid, dumps)
    return tuple(
        _thread(thread.get("thread_name") or "", [(f["filename"], f["line"], f["name"]) for f in thread["frames"]])
        for thread in threads
    )


def native_stack(pid: int) -> tuple[str, ...]:
    """The functions of the communication layer that a thread is in, innermost first."""
    for thread in _py_spy(pid, "--native", seconds=_NATIVE_SECONDS):
        if functions := communication_layer(frame["name"] for frame in thread["frames"] if not frame["line"]):
            return functions
    return ()


def communication_layer(functions: Iterable[str]) -> tuple[str, ...]:
    """The few of a native stack's functions that say how it communicates."""
    names = [re.sub(r"[<(].*", "", function) for function in functions]
    communicating = [name for name in names if _COMMUNICATION.search(name)]
    # Further out there is only XLA's executor, for which py-spy guesses the nearest exported name.
    thunk = next((i for i, name in enumerate(communicating) if "Thunk::" in name), 5)
    return tuple(dict.fromkeys(communicating[: thunk + 1]))[-6:]


def find_py_spy() -> str | None:
    return shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy")


def dump(pid: int, *flags: str, seconds: float) -> list[dict[str, Any]]:
    """The threads as py-spy gives them. If it fails, the SubprocessError has its words."""
    command = [find_py_spy() or "py-spy", "dump", "--json", *flags, "--pid", str(pid)]
    result = subprocess.run(command, capture_output=True, timeout=seconds)
    if result.returncode:
        raise subprocess.SubprocessError(result.stderr.decode(errors="replace").strip())
    return list(json.loads(result.stdout))


def parse_dump(text: str) -> tuple[Thread, ...]:
    """The threads in faulthandler's output."""
    blocks = re.split(r"^(?:Current thread|Thread|Stack) .*most recent call first\):$", text, flags=re.M)[1:]
    return tuple(
        _thread("", [(file, int(line), name) for file, line, name in _DUMPED_FRAME.findall(block)]) for block in blocks
    )


def _thread(name: str, places: list[tuple[str, int, str]]) -> Thread:
    runs_the_cell = any(file == frames.BOUNDARY for file, _, _ in places) or len(places) >= _DEEPEST
    return Thread(public_name(name), runs_the_cell, frames.describe(places)[:_DEEPEST])


def _py_spy(pid: int, mode: str, seconds: float) -> list[dict[str, Any]]:
    with tolerate("read stacks with py-spy", OSError, ValueError, subprocess.SubprocessError):
        return dump(pid, mode, seconds=seconds)
    return []


def _by_signal(pid: int, dumps: int) -> tuple[Thread, ...]:
    start = size = os.fstat(dumps).st_size
    try:
        os.kill(pid, STACK_SIGNAL)
    except OSError:  # it has died
        return ()
    for _ in range(20):
        time.sleep(0.05)
        before, size = size, os.fstat(dumps).st_size
        if start < size == before:
            break
    return parse_dump(os.pread(dumps, size - start, start).decode(errors="replace"))
