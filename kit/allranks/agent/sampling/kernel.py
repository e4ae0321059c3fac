"""What Linux shows of a thread without stopping it. Other systems, and some sandboxes, show less or nothing."""

from __future__ import annotations

import contextlib
import enum
import os
import platform
import struct
from typing import NamedTuple

from allranks.agent.sampling.python import RemotePython
from allranks.agent.sampling.samples import SleepsOn

_SHOWS_THREADS = os.path.isdir("/proc/self/task")
_FUTEX = {"x86_64": b"202", "aarch64": b"98", "ppc64le": b"221"}.get(platform.machine())
_PRIVATE = 128  # among the flags of a futex: no other process has it
_WAIT_BITSET, _OPERATION_BITS = 9, 0x7F
_SEMAPHORE = struct.Struct("III")  # glibc's: its value, its waiters, and whether it is shared


class RunState(enum.Enum):
    RUNNABLE = enum.auto()  # whether it has a CPU or not
    ASLEEP = enum.auto()
    STOPPED = enum.auto()
    ENDED = enum.auto()
    UNKNOWN = enum.auto()


_STATES = {
    b"R": RunState.RUNNABLE,
    b"T": RunState.STOPPED,
    b"t": RunState.STOPPED,
    b"Z": RunState.ENDED,
    b"X": RunState.ENDED,
    b"": RunState.ENDED,
}


class KernelFile:
    """A file of /proc or /sys, which is kept open since that makes a reading ten times cheaper."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._file = None
        with contextlib.suppress(OSError):
            self._file = open(path, "rb", buffering=0)  # noqa: SIM115

    def read(self) -> bytes:
        """Return the present content. There is none if the file is missing or forbidden, or its thread has ended."""
        if self._file is None:
            return b""
        try:
            return os.pread(self._file.fileno(), 1024, 0)
        except OSError:
            return b""

    def __del__(self) -> None:
        if self._file:
            self._file.close()


class CpuTimes(NamedTuple):
    """A thread's totals in seconds. Linux adds to each only when such a stretch ends, or at a tick of its clock."""

    running: float
    ready: float  # to run, but without a CPU


class KernelThread:
    def __init__(self, pid: int, native_id: int) -> None:
        folder = f"/proc/{pid}/task/{native_id}"
        self._stat, self._syscall = KernelFile(f"{folder}/stat"), KernelFile(f"{folder}/syscall")
        self._schedstat = KernelFile(f"{folder}/schedstat")

    def state(self) -> RunState:
        if not _SHOWS_THREADS:
            return RunState.UNKNOWN
        _, _, after_name = self._stat.read().rpartition(b") ")
        return _STATES.get(after_name[:1], RunState.ASLEEP)

    def cpu_times(self) -> CpuTimes:
        return _cpu_times(self._schedstat)

    def wait(self, python: RemotePython) -> SleepsOn | None:
        """Return what it sleeps on, by the system call that it is in. None if it runs, or that is not shown."""
        call = self._syscall.read().split()
        if len(call) < 3 or _FUTEX is None:
            return None
        if call[0] != _FUTEX:
            return SleepsOn.OTHER
        address, flags = int(call[1], 16), int(call[2], 16)
        if not flags & _PRIVATE:
            return SleepsOn.OTHER
        if python.is_in_gil(address):
            return SleepsOn.GIL
        if flags & _OPERATION_BITS == _WAIT_BITSET and _is_semaphore(python, address):
            return SleepsOn.LOCK
        return SleepsOn.NATIVE


def running_seconds(pid: int, native_id: int) -> float:
    """Return for how long a thread has run."""
    return _cpu_times(KernelFile(f"/proc/{pid}/task/{native_id}/schedstat")).running


def thread_name(pid: int, native_id: int) -> bytes:
    return KernelFile(f"/proc/{pid}/task/{native_id}/comm").read()


def _cpu_times(schedstat: KernelFile) -> CpuTimes:
    fields = schedstat.read().split()
    if not fields:
        return CpuTimes(0.0, 0.0)
    return CpuTimes(int(fields[0]) / 1e9, int(fields[1]) / 1e9)


def _is_semaphore(python: RemotePython, address: int) -> bool:
    """Python makes its locks of semaphores, where C and C++ libraries use mutexes and conditions."""
    try:
        value, waiters, is_shared = _SEMAPHORE.unpack(python.read(address, _SEMAPHORE.size))
    except OSError:  # it has been freed since
        return False
    return bool(value == 0 and 0 < waiters < 4096 and not is_shared)
