"""Follow a rank's live files, and yield what has changed in them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from time import time_ns
from typing import NamedTuple

from allranks.trace import records
from allranks.trace.records import HEADER, HEADER_SIZE, OFFSET, RECORD, State, slot_at

_OPEN = re.compile(b"[%c%c%c]" % (State.HELD, State.ENTERED, State.PENDING))


class Change(NamedTuple):
    file: str
    offset: int
    data: bytes


class _JournalTail:
    def __init__(self, name: str, fd: int) -> None:
        self.name, self.fd, self.sent = name, fd, 0

    def changes(self) -> list[Change]:
        data = os.pread(self.fd, os.fstat(self.fd).st_size - self.sent, self.sent)
        data = data[: data.rfind(b"\n") + 1]
        self.sent += len(data)
        return [Change(self.name, self.sent - len(data), data)] if data else []


class _RingTail:
    def __init__(self, name: str, fd: int) -> None:
        self.name, self.fd, self.sent = name, fd, 0
        self.announced = name != records.RINGS[0]  # every rank has the first ring, even if empty
        self.open: dict[int, bytes] = {}  # by offset: records that may still change in place

    def count(self) -> int:
        return int(HEADER.unpack(os.pread(self.fd, HEADER.size, 0))[-1])

    def changes(self) -> list[Change]:
        header = os.pread(self.fd, HEADER_SIZE, 0)
        *_, capacity, count = HEADER.unpack_from(header)
        changes = []
        for offset, known in list(self.open.items()):
            if (record := os.pread(self.fd, RECORD.size, offset)) != known:
                del self.open[offset]
                changes.append(self._note_open(offset, record))
        serial = max(self.sent, count - capacity) + 1
        while serial <= count:
            length = min(count - serial + 1, capacity - (serial - 1) % capacity)
            offset = slot_at(serial, capacity)
            changes.append(self._note_open(offset, os.pread(self.fd, length * RECORD.size, offset)))
            serial += length
        if count != self.sent or not self.announced:
            changes.append(Change(self.name, 0, header))
        self.sent, self.announced = count, True
        return changes

    def _note_open(self, offset: int, data: bytes) -> Change:
        for match in _OPEN.finditer(data[OFFSET["state"] :: RECORD.size]):
            at = match.start() * RECORD.size
            self.open[offset + at] = data[at : at + RECORD.size]
        return Change(self.name, offset, data)


class Tail:
    def __init__(self, fds: Mapping[str, int]) -> None:
        self._status = _JournalTail(records.STATUS, fds[records.STATUS])
        self._tables = _JournalTail(records.TABLES, fds[records.TABLES])
        self._rings = [_RingTail(name, fds[name]) for name in records.RINGS]

    def progress(self) -> int:
        """A number that grows with every new record."""
        return sum(ring.count() for ring in self._rings)

    def has_status(self) -> bool:
        """Whether the status journal has grown since the last changes."""
        return os.fstat(self._status.fd).st_size > self._status.sent

    def waiting(self) -> bool:
        """Whether, as of the last changes, the rank was inside a call that may wait for others."""
        kinds = (record[OFFSET["kind"]] for ring in self._rings for record in ring.open.values())
        return any(kind in records.WAITING_KINDS for kind in kinds)

    def changes(self) -> list[Change]:
        """In the order in which to apply them, which is the reverse of the order in which they were read.

        So a reader that sees a cell's end sees all of its records, and one that sees a record sees its tables.
        """
        clock = Change(records.CLOCK, 0, b"%d\n" % time_ns())
        status = self._status.changes()
        rings = [change for ring in self._rings for change in ring.changes()]
        return [*self._tables.changes(), *rings, *status, clock]
