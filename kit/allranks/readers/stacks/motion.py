"""What the kernel shows of whether a process moves.

Stacks alone cannot tell. A healthy job may be in the same collective in every sample, and MPI uses the CPU as fully
when it waits as when it works.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
import re
import time
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from allranks.verbose import tolerate

_INTERPRETER = re.compile(r"/(libpython3[^/]*|python[^/]*)$")
_POLLS = re.compile(
    r"\[vdso\]|/(mca_|lib(c[.-]|pthread|mpi|open-|pmix|uc[pst]|fabric|psm|ibverbs|mlx|cxi|cuda|nccl|rccl|hsa|amdhip))"
)
_SEIZE, _INTERRUPT, _DETACH, _WAIT_FOR_THREADS = 0x4206, 0x4207, 17, 0x40000000
_PROBES = 12
_PROBING_SECONDS = 1.5


class Mapping(NamedTuple):
    start: int
    end: int
    writable: bool
    file: str


def mappings(pid: int) -> list[Mapping]:
    found = []
    for line in Path(f"/proc/{pid}/maps").read_text(errors="replace").splitlines():
        span, permissions, _, _, _, *file = line.split(maxsplit=5)
        start, end = (int(address, 16) for address in span.split("-"))
        found.append(Mapping(start, end, "w" in permissions, "".join(file)))
    return found


def interpreter_data(pid: int) -> list[Mapping]:
    """The interpreter's static variables. Its counters and free lists are there, so running Python changes them."""
    return [each for each in mappings(pid) if each.writable and _INTERPRETER.search(each.file)]


def checksum(pid: int, parts: Iterable[Mapping]) -> int:
    total = 0
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for part in parts:
            total = zlib.crc32(os.pread(memory.fileno(), part.end - part.start, part.start), total)
    return total


def host_thread_ids(pid: int) -> dict[int, int]:
    """The ids that a process's threads have here, by those that they have in its own PID namespace."""
    ids = {}
    for status in Path(f"/proc/{pid}/task").glob("*/status"):
        with contextlib.suppress(OSError):  # the thread has ended
            if found := re.search(r"^NSpid:(.+)", status.read_text(errors="replace"), re.MULTILINE):
                ids[int(found[1].split()[-1])] = int(status.parent.name)
    return ids


def switches(pid: int, thread: int) -> int | None:
    """How often a thread has left the CPU; None while it runs. If that stays the same, the thread has slept."""
    try:
        status = Path(f"/proc/{pid}/task/{thread}/status").read_text(errors="replace")
    except OSError:
        return None
    return None if "\nState:\tR" in status else sum(map(int, re.findall(r"ctxt_switches:\s*(\d+)", status)))


def only_polls(pid: int) -> bool:
    """Whether a busy process spends its time in MPI, a GPU's driver or the kernel, and none in computing.

    py-spy cannot tell, since it does not see XLA's threads, on which mpi4jax makes its calls.
    """
    addresses: list[int] = []
    hits, deadline = 0, time.monotonic() + _PROBING_SECONDS
    with tolerate("see where a process spends its time", OSError):
        # An MPI that naps between its polls is seldom caught running.
        while hits < _PROBES and time.monotonic() < deadline:
            running = (tid for tid in map(int, os.listdir(f"/proc/{pid}/task")) if switches(pid, tid) is None)
            found = [_instruction(pid, thread) for thread in itertools.islice(running, 4)]
            addresses += found
            hits += bool(found)
            time.sleep(0.02 if found else 0.001)
        polling = [each for each in mappings(pid) if _POLLS.search(each.file)]
        elsewhere = [at for at in addresses if not any(each.start <= at < each.end for each in polling)]
        return 4 * len(elsewhere) <= len(addresses)
    return False


def _instruction(pid: int, thread: int) -> int:
    """The address that a thread executes. The kernel tells it only while the thread is paused."""
    _ptrace(_SEIZE, thread)
    signal = 0
    try:
        _ptrace(_INTERRUPT, thread)
        _, status = os.waitpid(thread, _WAIT_FOR_THREADS)
        if status >> 16 == 0:  # a signal for the program came first, and must still reach it
            signal = os.WSTOPSIG(status)
        return int(Path(f"/proc/{pid}/task/{thread}/syscall").read_text().split()[-1], 16)
    finally:
        _ptrace(_DETACH, thread, signal)


def _ptrace(request: int, thread: int, data: int = 0) -> None:
    if ctypes.CDLL(None, use_errno=True).ptrace(request, thread, None, ctypes.c_void_p(data)) < 0:
        raise OSError(ctypes.get_errno(), "ptrace failed")
