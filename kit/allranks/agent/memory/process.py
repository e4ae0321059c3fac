"""Read how much memory a rank and its child processes use.

Mapped files and shared memory are left out. They fill as a rank reads its data, and as MPI's buffers and our own rings
come into use, and none of that is a leak.
"""

from __future__ import annotations

import contextlib
import os
import re
import time

_STATUS = re.compile(rb"^(VmRSS|RssAnon|VmSwap):\s*([0-9]+) kB$", re.M)
_ROLLUP = re.compile(rb"^(Anonymous|Shared_Dirty|SwapPss):\s*([0-9]+) kB$", re.M)
_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.2, 5.0
_PAUSE_PER_COST = 300
_HEAD_START = 0.2  # seconds of CPU time that need no pause, so that a short cell is seen in detail too


def own_bytes(pid: int) -> int | None:
    """Return what a process has in memory or in swap. None once it has begun to die."""
    fields = dict(_STATUS.findall(_read(f"/proc/{pid}/status")))
    resident = fields.get(b"RssAnon", fields.get(b"VmRSS"))  # gVisor tells only the sum
    if resident is None:
        return None
    return (int(resident) + int(fields.get(b"VmSwap", 0))) * 1024


class ChildMemory:
    """The descendants of a rank, such as a loader's workers. They are costly to measure, so that is done less often."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._bytes = 0
        self._due = 0.0
        self._allowance = _HEAD_START
        self._pause = _PAUSE_SECONDS

    def private_bytes(self) -> int:
        """Return what they share with nobody. That grows too as a forked worker touches the pages of its parent."""
        if time.monotonic() < self._due:
            return self._bytes
        began = time.thread_time()
        descendants = _descendants(self._pid)
        self._bytes = sum(map(_private_bytes, descendants))
        self._pause = _PAUSE_SECONDS if descendants else min(1.5 * self._pause, _LONGEST_PAUSE_SECONDS)
        cost = time.thread_time() - began
        self._allowance -= cost
        self._due = time.monotonic() + self._pause
        if self._allowance < 0:
            self._due += _PAUSE_PER_COST * cost
        return self._bytes


def _descendants(pid: int) -> list[int]:
    """All but this agent. psutil would read every process of the host for that, in each rank's agent."""
    found, parents = [], [pid]
    while parents:
        for child in _children(parents.pop()):
            if child != os.getpid():
                found.append(child)
                parents.append(child)
    return found


def _children(pid: int) -> list[int]:
    children: list[int] = []
    with contextlib.suppress(OSError):  # it has ended
        for thread in os.listdir(f"/proc/{pid}/task"):
            children += map(int, _read(f"/proc/{pid}/task/{thread}/children").split())
    return children


def _private_bytes(pid: int) -> int:
    """`Private_Dirty` would count the pages of a mapped file that is new, or lies in /dev/shm."""
    fields = dict(_ROLLUP.findall(_read(f"/proc/{pid}/smaps_rollup")))
    resident = int(fields.get(b"Anonymous", 0)) - int(fields.get(b"Shared_Dirty", 0))
    return (max(0, resident) + int(fields.get(b"SwapPss", 0))) * 1024


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:  # ten times a second, so without pathlib's work
            return file.read()
    except OSError:
        return b""
