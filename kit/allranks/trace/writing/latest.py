"""Take the end of a running rank's trace, as files of bounded size that read like those of a whole trace."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from time import time_ns
from typing import get_args

from allranks.trace import records
from allranks.trace.entries.numbers import NumbersEntry
from allranks.trace.json_text import to_json
from allranks.trace.records import HEADER, HEADER_SIZE, RECORD, slot_at
from allranks.trace.tables import LISTINGS

# Of these a job writes ever more. Older ones can go without making the rest untrue.
_REPEATED = tuple(b'{"entry":"%s"' % tag for tag in (b"stack", b"digests", b"message", b"variables"))
# Only `diff` reads these, and it reads whole traces.
_NUMBERS = tuple(b'{"entry":"%s"' % kind.__struct_config__.tag.encode() for kind in get_args(NumbersEntry))
_SOURCE, _OPERATION = b'{"entry":"source"', b'{"entry":"operation"'


def latest_files(
    fds: Mapping[str, int], most_records: int = 512, most_journal_bytes: int = 256 << 10
) -> dict[str, bytes]:
    """Return a rank's files by name, given their descriptors. They are read in the order of `Tail.changes`.

    Args:
        fds: The descriptors of the files, by name.
        most_records: The records of each ring that are kept. The older ones look overwritten.
        most_journal_bytes: Above this size, a journal loses what a verdict can do without. What it needs stays.
    """
    files = {records.CLOCK: b"%d\n" % time_ns()}
    files[records.STATUS] = _shorter_status(_lines(fds[records.STATUS]), most_journal_bytes)
    for name in records.RINGS:
        ring = _smaller_ring(fds[name], most_records)
        if len(ring) > HEADER_SIZE or name == records.RINGS[0]:  # every rank has the first
            files[name] = ring
    files[records.TABLES] = _shorter_tables(_lines(fds[records.TABLES]), most_journal_bytes)
    return files


def _smaller_ring(fd: int, most_records: int) -> bytes:
    *layout, capacity, count = HEADER.unpack(os.pread(fd, HEADER.size, 0))
    kept = min(capacity, most_records)
    ring = bytearray(HEADER_SIZE + min(count, kept) * RECORD.size)
    HEADER.pack_into(ring, 0, *layout, kept, count)
    serial = max(0, count - kept) + 1
    while serial <= count:
        length = min(count - serial + 1, capacity - (serial - 1) % capacity, kept - (serial - 1) % kept)
        at, size = slot_at(serial, kept), length * RECORD.size
        ring[at : at + size] = os.pread(fd, size, slot_at(serial, capacity))
        serial += length
    return bytes(ring)


def _lines(fd: int) -> list[bytes]:
    data = os.pread(fd, os.fstat(fd).st_size, 0)
    return data[: data.rfind(b"\n") + 1].splitlines(keepends=True)


def _shorter_status(lines: list[bytes], most_bytes: int) -> bytes:
    """Drop the oldest of the entries that repeat, but never the latest of a kind."""
    lines = [line for line in lines if not line.startswith(_NUMBERS)]
    excess = sum(map(len, lines)) - most_bytes
    latest = {_start_of(line): number for number, line in enumerate(lines)}
    kept = []
    for number, line in enumerate(lines):
        if excess > 0 and line.startswith(_REPEATED) and number != latest[_start_of(line)]:
            excess -= len(line)
        else:
            kept.append(line)
    return b"".join(kept)


def _start_of(line: bytes) -> bytes:
    """The part of a line that names its kind."""
    return line[: line.find(b",")]


def _shorter_tables(lines: list[bytes], most_bytes: int) -> bytes:
    """Drop the listings of programs and then the sources, each time the largest first."""
    excess = sum(map(len, lines)) - most_bytes
    largest_first = sorted(range(len(lines)), key=lambda number: -len(lines[number]))
    for start, shorten in ((_OPERATION, _without_listings), (_SOURCE, _nothing)):
        for number in largest_first:
            line = lines[number]
            if excess > 0 and line.startswith(start):
                lines[number] = shorten(line)
                excess -= len(line) - len(lines[number])
    return b"".join(lines)


def _without_listings(line: bytes) -> bytes:
    fields = {name: value for name, value in json.loads(line).items() if name not in LISTINGS}
    return to_json(fields) + b"\n"


def _nothing(line: bytes) -> bytes:
    return b""
