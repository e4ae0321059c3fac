"""Follow the files that a running rank writes, and report what has changed in them.

A rank's agent does this from outside. It sends the changes to the kernel, or writes them to a trace folder, and
applying them in order gives a copy of the files.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from time import time_ns
from typing import NamedTuple

from allranks.trace import records
from allranks.trace.records import HEADER, HEADER_SIZE, OFFSET, RECORD, State, slot_at
from allranks.trace.timing.stored import CHECKSUM_SIZE, checked_line

# A record whose state is still 0 is being written, so it is read again too.
_OPEN_STATE = re.compile(b"[\0%c%c%c]" % (State.HELD, State.ENTERED, State.PENDING))
_NO_END = re.compile(b"\0")  # in the highest byte of that time


class Change(NamedTuple):
    """Bytes to write at an offset of one of a rank's files."""

    file: str
    offset: int
    data: bytes

    def apply_to(self, copy: bytearray) -> range:
        """Write into a copy of the file, and return the offsets that were written. A gap is filled with zeros."""
        start, stop = min(self.offset, len(copy)), self.offset + len(self.data)
        copy.extend(bytes(self.offset - start))
        copy[self.offset : stop] = self.data
        return range(start, stop)


class JournalTail:
    """Follows a journal, which only grows. Only whole lines are reported."""

    def __init__(self, name: str, fd: int) -> None:
        self._name = name
        self._fd = fd
        self._bytes_sent = 0

    def unsent_bytes(self) -> int:
        return os.fstat(self._fd).st_size - self._bytes_sent

    def changes(self) -> list[Change]:
        offset = self._bytes_sent
        data = os.pread(self._fd, self.unsent_bytes(), offset)
        lines = data[: data.rfind(b"\n") + 1]
        if not lines:
            return []
        self._bytes_sent += len(lines)
        return [Change(self._name, offset, lines)]


class _RingTail:
    """Follows a ring, in which new records overwrite the oldest, and open records change in place."""

    def __init__(self, name: str, fd: int) -> None:
        self._name = name
        self._fd = fd
        self._records_sent = 0
        self._header_due = name == records.RINGS[0]  # every rank has the first ring, even if it is empty
        self.open_records: dict[int, bytes] = {}  # by offset, as last sent

    def count(self) -> int:
        """Return the number of records ever written."""
        *_, count = HEADER.unpack(os.pread(self._fd, HEADER.size, 0))
        return max(int(count), self._records_sent)

    def latest_start(self) -> int:
        """Return when the latest record began, or 0 without one."""
        *_, capacity, count = HEADER.unpack(os.pread(self._fd, HEADER.size, 0))
        if not count:
            return 0
        return int.from_bytes(os.pread(self._fd, 8, slot_at(count, capacity) + OFFSET["start"]), "little")

    def changes(self) -> list[Change]:
        header = bytearray(os.pread(self._fd, HEADER_SIZE, 0))
        *layout, capacity, count = HEADER.unpack_from(header)
        count = self._checked(count, capacity)
        HEADER.pack_into(header, 0, *layout, capacity, count)
        self._forget_overwritten(count - capacity)
        changes = self._updated_records() + self._new_records(capacity, count)
        if count != self._records_sent or self._header_due:
            changes.append(Change(self._name, 0, bytes(header)))
        self._records_sent = count
        self._header_due = False
        return changes

    def _checked(self, count: int, capacity: int) -> int:
        """Return `count` if its record is there, or else the earlier count.

        A count may be read while it changes or, on some CPUs, before its record. Then the next look gets it.
        """
        if count <= self._records_sent:
            return self._records_sent
        newest = int.from_bytes(os.pread(self._fd, 8, slot_at(count, capacity)), "little")
        if newest < count:
            return self._records_sent
        return count

    def _forget_overwritten(self, last_serial: int) -> None:
        """Follow no open record up to this one. What has taken its place comes with the new records."""
        for offset, sent in list(self.open_records.items()):
            if 0 < int.from_bytes(sent[:8], "little") <= last_serial:
                del self.open_records[offset]

    def _updated_records(self) -> list[Change]:
        changes = []
        for offset, sent in list(self.open_records.items()):
            record = os.pread(self._fd, RECORD.size, offset)
            if record != sent:
                record = self._mended(offset, record)
                del self.open_records[offset]
                self._remember_open_records(offset, record)
                changes.append(Change(self._name, offset, record))
        return changes

    def _new_records(self, capacity: int, count: int) -> list[Change]:
        """Return one change, or two if the new records wrap around the end of the ring."""
        changes = []
        serial = max(self._records_sent, count - capacity) + 1
        while serial <= count:
            slots_to_end = capacity - (serial - 1) % capacity
            length = min(count - serial + 1, slots_to_end)
            offset = slot_at(serial, capacity)
            data = self._mended(offset, os.pread(self._fd, length * RECORD.size, offset))
            self._remember_open_records(offset, data)
            changes.append(Change(self._name, offset, data))
            serial += length
        return changes

    def _mended(self, offset: int, data: bytes) -> bytes:
        """Read those records again that ended while they were read. They have their last state, but older fields.

        A record's end is written after those fields, and read before them. So such a record has none.
        """
        mended = None
        for match in _NO_END.finditer(data[OFFSET["end"] + 7 :: RECORD.size]):
            start = match.start() * RECORD.size
            if data[start + OFFSET["state"]] >= State.DONE:
                if mended is None:
                    mended = bytearray(data)
                mended[start : start + RECORD.size] = os.pread(self._fd, RECORD.size, offset + start)
        return data if mended is None else bytes(mended)

    def _remember_open_records(self, offset: int, data: bytes) -> None:
        states = data[OFFSET["state"] :: RECORD.size]  # one byte per record
        for match in _OPEN_STATE.finditer(states):
            start = match.start() * RECORD.size
            self.open_records[offset + start] = data[start : start + RECORD.size]


class _TimingTail:
    """Follows the file that the agent overwrites with its sums. Its first line changes with the rest."""

    def __init__(self, fd: int | None) -> None:
        self._fd = fd
        self._sent = b""

    def changes(self) -> list[Change]:
        if self._fd is None or os.pread(self._fd, CHECKSUM_SIZE, 0) == self._sent:
            return []
        data = os.pread(self._fd, os.fstat(self._fd).st_size, 0)
        if not checked_line(data):
            return []
        self._sent = data[:CHECKSUM_SIZE]
        return [Change(records.TIMING, 0, data)]


class Tail:
    """Follows all files of one rank, given their descriptors by name."""

    def __init__(self, fds: Mapping[str, int]) -> None:
        self._status = JournalTail(records.STATUS, fds[records.STATUS])
        self._tables = JournalTail(records.TABLES, fds[records.TABLES])
        self._timing = _TimingTail(fds.get(records.TIMING))
        self._rings = [_RingTail(name, fds[name]) for name in records.RINGS]

    def progress(self) -> int:
        """Return a number that grows with every new record."""
        return sum(ring.count() for ring in self._rings)

    def seconds_since_progress(self) -> float:
        return (time_ns() - max(ring.latest_start() for ring in self._rings)) / 1e9

    def has_status(self) -> bool:
        """Whether the status journal has grown since the last changes."""
        return self._status.unsent_bytes() > 0

    def waiting(self) -> bool:
        """Whether, as of the last changes, the rank was inside a call that may wait for others."""
        for ring in self._rings:
            for record in ring.open_records.values():
                flags = int.from_bytes(record[OFFSET["flags"] :], "little")
                if record[OFFSET["kind"]] in records.WAITING_KINDS or flags & records.Flag.SHARED:
                    return True
        return False

    def has_open_requests(self) -> bool:
        """Whether, as of the last changes, the rank had yet to wait for an MPI request other than a receive."""
        for ring in self._rings:
            for record in ring.open_records.values():
                is_launch = record[OFFSET["flags"]] & records.Flag.LAUNCH
                is_request = record[OFFSET["kind"]] in (records.Kind.SEND, records.Kind.COLLECTIVE) and not is_launch
                if is_request and record[OFFSET["state"]] == State.PENDING:
                    return True
        return False

    def changes(self) -> list[Change]:
        """Return the changes in the order in which to apply them, which is the reverse of the order of reading.

        So a reader that sees a cell's end sees all of its records, and one that sees a record sees its tables.
        """
        clock = Change(records.CLOCK, 0, b"%d\n" % time_ns())
        status = self._status.changes()
        rings = []
        for ring in self._rings:
            rings += ring.changes()
        return [*self._tables.changes(), *rings, *self._timing.changes(), *status, clock]
