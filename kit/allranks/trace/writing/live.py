"""A rank's side of the trace: rings of records and journals of JSON lines.

They live in anonymous files that the rank shares with its agent. So evidence outlasts the rank, a full
disk cannot fault a write, and nothing is left to clean up.
"""

from __future__ import annotations

import fcntl
import mmap
import os
import resource
import tempfile
import threading
from collections.abc import Callable, Sequence
from time import time_ns

import msgspec

from allranks.trace import records
from allranks.trace.entries.base import Entry
from allranks.trace.json_text import to_json
from allranks.trace.records import HEADER_SIZE, NOBODY, OFFSET, RECORD, State
from allranks.verbose import tolerate

JOURNAL_LIMIT = 256 << 20

_COUNT_WORD = records.COUNT_AT // 8
_ENTERED, _END, _STATE, _FLAGS_AT = OFFSET["entered"], OFFSET["end"], OFFSET["state"], OFFSET["flags"]
_ENCODER = msgspec.json.Encoder()


def anonymous_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("allranks")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Ring:
    """The latest `capacity` records of one writer. A record is complete before the count says that it exists."""

    def __init__(self, capacity: int = records.CAPACITY) -> None:
        largest_file, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
        if largest_file != resource.RLIM_INFINITY:  # `ulimit -f` holds for anonymous files too
            capacity = max(1, min(capacity, (largest_file - HEADER_SIZE) // RECORD.size))
        self.fd = anonymous_file()
        os.ftruncate(self.fd, HEADER_SIZE + capacity * RECORD.size)
        self._use(mmap.mmap(self.fd, 0))
        records.HEADER.pack_into(self.memory, 0, records.MAGIC, records.FORMAT, RECORD.size, capacity, 0)
        self.capacity = capacity
        self.count = 0

    def _use(self, memory: mmap.mmap) -> None:
        self.memory = memory
        # What a reader may be looking at is stored through these. `pack_into` clears its target before it fills it.
        self._words, self._shorts = memoryview(memory).cast("Q"), memoryview(memory).cast("H")
        self._lock = threading.RLock()

    def append(
        self,
        kind: int,
        state: int,
        flags: int,
        cell: int,
        operation: int,
        site: int,
        group: int = 0,
        seq: int = 0,
        signature: int = 0,
        chain: int = 0,
        thread: int = 0,
        count: int = 0,
        tag: int = 0,
        device: int = NOBODY,
    ) -> int:
        """Add a record, and return its serial. `records.FIELDS` explains the arguments."""
        now = time_ns()
        with self._lock:
            serial = self.count + 1
            RECORD.pack_into(
                self.memory, HEADER_SIZE + self.count % self.capacity * RECORD.size,
                serial, now, 0 if state == State.HELD else now, 0, group, seq, signature, chain,
                operation, site, count, cell, NOBODY, tag, 0, 0, thread >> 12 & 0xFFFFFFFF, device, kind, state, flags,
            )  # fmt: skip
            self.count = serial
            self._words[_COUNT_WORD] = serial
        return serial

    def advance(self, serial: int, state: int, flags: int = 0) -> None:
        """Move a record to a later state, unless the ring has overwritten it."""
        if self.count - serial >= self.capacity:
            return
        at = HEADER_SIZE + (serial - 1) % self.capacity * RECORD.size
        if state == State.ENTERED:
            self._words[(at + _ENTERED) // 8] = time_ns()
        elif state != State.PENDING:
            self._words[(at + _END) // 8] = time_ns()
        if flags:
            self.add_flags(serial, flags)
        self.memory[at + _STATE] = state

    def finish(self, serial: int, end: int) -> None:
        """Mark a record as done, which it has been since `end`."""
        if self.count - serial < self.capacity:
            at = records.slot_at(serial, self.capacity)
            self._words[(at + _END) // 8] = end
            self.memory[at + _STATE] = State.DONE

    def add_flags(self, serial: int, flags: int) -> None:
        if self.count - serial < self.capacity:
            at = records.slot_at(serial, self.capacity) + _FLAGS_AT
            self._shorts[at // 2] |= flags

    def set_group(self, serial: int, group: int, signature: int) -> None:
        """Complete a record that was appended before these were known. A reader goes by the group, so it comes last."""
        if self.count - serial < self.capacity:
            at = records.slot_at(serial, self.capacity)
            self._words[(at + OFFSET["signature"]) // 8] = signature
            self._words[(at + OFFSET["group"]) // 8] = group

    def detach(self) -> None:
        """Write to private memory from now on. C code may hold the old address, so that stays mapped."""
        self._shared = self.memory
        self._use(mmap.mmap(-1, len(self.memory)))


class Journal:
    """JSON lines, each added in one write, so that several processes may share the file."""

    def __init__(self, fd: int | None = None, on_loss: Callable[[], None] = lambda: None) -> None:
        self.fd = anonymous_file() if fd is None else fd
        fcntl.fcntl(self.fd, fcntl.F_SETFL, os.O_APPEND)
        self.holder: int | None = None  # another process that has the file open, under the same number
        self.muted = False
        self._file = os.fstat(self.fd)
        self._on_loss = on_loss

    def add(self, entry: Entry, *, id: int | None = None) -> None:
        if not self.muted:
            self.add_anyway(entry, id=id)

    def add_anyway(self, entry: Entry, *, id: int | None = None) -> None:
        self._write(encode(entry, id=id))

    def add_in_bulk(self, entries: Sequence[Entry]) -> None:
        """Add entries in a tenth of the time. They must hold only finite numbers, and none of the user's text."""
        if entries and not self.muted:
            self._write(_ENCODER.encode_lines(entries))

    def _write(self, lines: bytes) -> None:
        written = 0
        with tolerate("add to a journal", OSError):
            if self._size() < JOURNAL_LIMIT:
                written = os.write(self.fd, lines)
        if written < len(lines):
            self._on_loss()

    def _size(self) -> int:
        """The file's size. A program may close descriptors that it did not open, and then reuse their numbers."""
        try:
            file = os.fstat(self.fd)
        except OSError:
            reopened = os.open(f"/proc/{self.holder}/fd/{self.fd}", os.O_WRONLY | os.O_APPEND)
            if reopened != self.fd:
                os.dup2(reopened, self.fd, inheritable=False)
                os.close(reopened)
            file = os.fstat(self.fd)
        if not os.path.samestat(file, self._file):
            raise OSError("the descriptor now belongs to a file of the program's")
        return file.st_size


def encode(entry: Entry, *, id: int | None = None) -> bytes:
    """One line of a journal. `id` is the number by which records refer to an entry of the tables."""
    fields = msgspec.to_builtins(entry)
    if id is not None:
        fields["id"] = id
    return to_json(fields) + b"\n"
