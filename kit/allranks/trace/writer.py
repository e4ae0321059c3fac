"""A rank's side of the trace: rings of records and journals of JSON lines.

They live in anonymous files that the rank shares with its agent. So evidence outlasts the rank, a full
disk cannot fault a write, and nothing is left to clean up.
"""

from __future__ import annotations

import fcntl
import json
import mmap
import os
import struct
import tempfile
import threading
from time import time_ns

import msgspec

from allranks.log import tolerate
from allranks.trace import records
from allranks.trace.entries import Entry
from allranks.trace.records import HEADER_SIZE, NOBODY, OFFSET, RECORD

JOURNAL_LIMIT = 256 << 20

_WORD = struct.Struct("<Q")
_FLAGS = struct.Struct("<H")
_ENTERED, _END, _STATE, _FLAGS_AT = OFFSET["entered"], OFFSET["end"], OFFSET["state"], OFFSET["flags"]


def anonymous_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("allranks")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Ring:
    """The latest `capacity` records of one writer. A record is complete before the count says that it exists."""

    def __init__(self, capacity: int = records.CAPACITY) -> None:
        self.fd = anonymous_file()
        os.ftruncate(self.fd, HEADER_SIZE + capacity * RECORD.size)
        self.memory = mmap.mmap(self.fd, 0)
        records.HEADER.pack_into(self.memory, 0, records.MAGIC, records.FORMAT, RECORD.size, capacity, 0)
        self.capacity = capacity
        self.count = 0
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
    ) -> int:
        now = time_ns()
        with self._lock:
            serial = self.count + 1
            RECORD.pack_into(
                self.memory, HEADER_SIZE + self.count % self.capacity * RECORD.size,
                serial, now, 0 if state == records.State.HELD else now, 0, group, seq, signature, chain,
                operation, site, count, cell, NOBODY, 0, 0, 0, thread >> 12 & 0xFFFFFFFF, NOBODY, kind, state, flags,
            )  # fmt: skip
            self.count = serial
            _WORD.pack_into(self.memory, records.COUNT_AT, serial)
        return serial

    def advance(self, serial: int, state: int, flags: int = 0) -> None:
        """Move a record to a later state, unless the ring has overwritten it."""
        if self.count - serial >= self.capacity:
            return
        memory = self.memory
        at = HEADER_SIZE + (serial - 1) % self.capacity * RECORD.size
        if state != records.State.PENDING:
            _WORD.pack_into(memory, at + (_ENTERED if state == records.State.ENTERED else _END), time_ns())
        if flags:
            _FLAGS.pack_into(memory, at + _FLAGS_AT, _FLAGS.unpack_from(memory, at + _FLAGS_AT)[0] | flags)
        memory[at + _STATE] = state


class Journal:
    """JSON lines, each added in one write, so that several processes may share the file."""

    def __init__(self, fd: int | None = None) -> None:
        self.fd = anonymous_file() if fd is None else fd
        fcntl.fcntl(self.fd, fcntl.F_SETFL, os.O_APPEND)

    def add(self, entry: Entry, *, id: int | None = None) -> None:
        with tolerate("add to a journal", OSError):
            if os.fstat(self.fd).st_size < JOURNAL_LIMIT:
                os.write(self.fd, encode(entry, id=id))


def encode(entry: Entry, *, id: int | None = None) -> bytes:
    """One line of a journal. `id` is the number by which records refer to an entry of the tables."""
    fields = msgspec.to_builtins(entry)
    if id is not None:
        fields["id"] = id
    # Users' text may hold lone surrogates, which msgspec's own JSON refuses.
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"
