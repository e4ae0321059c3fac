"""What a rank's latest records say about its threads."""

from __future__ import annotations

import os
import struct
from collections.abc import Mapping

from allranks.trace import records
from allranks.trace.records import HEADER, OFFSET, RECORD, Flag, Kind, State

_LATEST = 16
_THREAD_AT = OFFSET["thread"]
_FIELDS = struct.Struct(f"<{_THREAD_AT}xI4xBBH")  # thread, kind, state and flags, with which a record ends
_OPEN = (State.HELD, State.ENTERED)
_COMPILING = (Kind.TRACE, Kind.COMPILE)


def recorded_id(ident: int) -> int:
    """Return the number by which records know a thread."""
    return ident >> 12 & 0xFFFFFFFF


class RingEnd:
    def __init__(self, fd: int) -> None:
        self._fd = fd
        *_, self._capacity, _ = HEADER.unpack(os.pread(fd, HEADER.size, 0))

    def count(self) -> int:
        return int.from_bytes(os.pread(self._fd, 8, records.COUNT_AT), "little")

    def latest(self, most: int = _LATEST) -> bytes:
        """Return the last few records, or fewer where the ring has just wrapped."""
        count = self.count()
        if not count:
            return b""
        length = min(most, (count - 1) % self._capacity + 1)
        return os.pread(self._fd, length * RECORD.size, records.slot_at(count - length + 1, self._capacity))


class LatestCalls:
    def __init__(self, fds: Mapping[str, int]) -> None:
        self._host, self._mpi = RingEnd(fds["host.ring"]), RingEnd(fds["mpi.ring"])

    def count(self) -> int:
        """Return the number of records ever written."""
        return self._host.count() + self._mpi.count()

    def is_in_mpi(self, ident: int) -> bool:
        """Whether a thread is inside one of the latest calls of MPI."""
        wanted = recorded_id(ident)
        for thread, _, state, _ in _FIELDS.iter_unpack(self._mpi.latest()):
            if state in _OPEN and thread == wanted:
                return True
        return False

    def is_in_launch(self, ident: int) -> bool:
        """Whether a thread is inside the call that launches a program. A small one runs there, on that thread."""
        record = self._host.latest(1)
        if not record:
            return False
        thread, _, state, flags = _FIELDS.unpack(record)
        return bool(state == State.ENTERED and flags & Flag.LAUNCH and thread == recorded_id(ident))

    def sole_caller(self) -> int | None:
        """Return the `recorded_id` of the thread that has made all the latest calls, if one has."""
        threads = set()
        for thread, kind, _, flags in _FIELDS.iter_unpack(self._host.latest() + self._mpi.latest()):
            if kind not in _COMPILING and not flags & Flag.IN_PROGRAM:
                threads.add(thread)
        if len(threads) != 1:
            return None
        return int(threads.pop())
