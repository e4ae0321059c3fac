"""The checksums beside a rank's stored files, by which a reader tells a damaged trace from a faulty job.

Whoever copies the files keeps them. A journal has one running sum and a ring one for each block, so their cost does not
grow with a job's age. A copy that is being written, or whose writer was killed, fits no sums. So the file's first line
says whether a write is under way.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Callable

import msgspec

from allranks.trace.changes import Change
from allranks.trace.records import CLOCK, RINGS, TIMING

CHECKSUMS = "checksums"
WRITING, WRITTEN = b"writing\n", b"written\n"
BLOCK = 1 << 14

_SUM = struct.Struct("<I")
_CLOCK_DIVISOR = 997


class FileSums(msgspec.Struct, frozen=True):
    length: int
    sums: bytes  # CRC-32s: one of a journal, or one of each block of a ring


def checked_clock(text: bytes) -> bytes:
    """Round a clock up to a multiple of a prime. It changes with every flush, so it must check itself."""
    return b"%d\n" % _round_up(int(text), _CLOCK_DIVISOR)


def is_checked_clock(text: bytes) -> bool:
    digits = text.removesuffix(b"\n")
    if digits == text or not digits.isdigit():
        return False
    return len(digits) < 20 and int(digits) % _CLOCK_DIVISOR == 0


class _JournalSum:
    def __init__(self) -> None:
        self._length = self._sum = 0

    def add(self, change: Change) -> None:
        new = change.data[self._length - change.offset :]  # after a copy in full, some lines come a second time
        self._length += len(new)
        self._sum = zlib.crc32(new, self._sum)

    def current(self) -> FileSums:
        return FileSums(self._length, _SUM.pack(self._sum))


class _RingSums:
    """Sums each block of a ring. It keeps a copy of the ring, since a change may cover only part of a block."""

    def __init__(self) -> None:
        self._ring = bytearray()
        self._sums: dict[int, bytes] = {}  # of the blocks that have not changed since they were summed

    def add(self, change: Change) -> None:
        written = change.apply_to(self._ring)
        for block in range(written.start // BLOCK, written.stop // BLOCK + 1):
            self._sums.pop(block, None)

    def current(self) -> FileSums:
        sums = []
        for block, start in enumerate(range(0, len(self._ring), BLOCK)):
            if block not in self._sums:
                self._sums[block] = _sum_of(self._ring[start : start + BLOCK])
            sums.append(self._sums[block])
        return FileSums(len(self._ring), b"".join(sums))


class Sums:
    """Follows the changes to one rank's files, from the first."""

    def __init__(self) -> None:
        self._files: dict[str, _JournalSum | _RingSums] = {}

    def add(self, change: Change) -> Change:
        """Return the change as it must be stored. The clock and the timing check themselves, and get no sums."""
        if change.file == CLOCK:
            return change._replace(data=checked_clock(change.data))
        if change.file == TIMING:
            return change
        if change.file not in self._files:
            self._files[change.file] = _RingSums() if change.file in RINGS else _JournalSum()
        self._files[change.file].add(change)
        return change

    def encode(self) -> bytes:
        """The file of checksums, after its first line."""
        line = msgspec.json.encode({name: file.current() for name, file in self._files.items()}) + b"\n"
        return _line_of_sum(line) + line


class Checker:
    """Checks what is read of one rank's files. `read` gives its file of checksums, and must be called before others."""

    def __init__(self, read: Callable[[], bytes]) -> None:
        self._read = read
        data = read()
        self._version = zlib.crc32(data)
        self.is_being_written = data.startswith(WRITING)
        self.damaged: set[str] = set()  # the names of files
        self.files: dict[str, FileSums] = {}
        self.has_sums = bool(data) and not self.is_being_written  # earlier releases wrote none
        if self.has_sums:
            try:
                self.files = _decode(data)
            except ValueError:
                self.suspect(CHECKSUMS)

    def suspect(self, name: str) -> None:
        """Take a file that does not fit its sums for damaged, unless the agent has written since those were read."""
        if not (self.is_being_written or self.damaged):
            self.is_being_written = zlib.crc32(self._read()) != self._version
        if not self.is_being_written:
            self.damaged.add(name)

    def journal(self, name: str, data: bytes) -> bytes:
        """The journal, or nothing if it is damaged. It may have grown since it was summed."""
        stored = self.files.get(name)
        if stored and _sum_of(memoryview(data)[: stored.length]) != stored.sums:
            self.suspect(name)
        if name in self.damaged:
            return b""
        return data

    def ring(self, name: str, read: Callable[[int, int], bytes], offset: int, length: int) -> bytes | memoryview:
        """Read a stretch of a ring, or nothing if it is damaged."""
        stored = self.files.get(name)
        if stored is None or self.is_being_written:
            return read(offset, length)
        start, stop = offset - offset % BLOCK, offset + length
        blocks = memoryview(read(start, _round_up(stop, BLOCK) - start))
        summed = blocks[: max(0, stored.length - start)]
        sums = b"".join(_sum_of(summed[at : at + BLOCK]) for at in range(0, len(summed), BLOCK))
        if sums and not stored.sums.startswith(sums, start // BLOCK * _SUM.size):
            self.suspect(name)
        if name in self.damaged:
            return b""
        return blocks[offset - start : stop - start]


def _round_up(number: int, step: int) -> int:
    return number + -number % step


def _sum_of(data: bytes | bytearray | memoryview) -> bytes:
    return _SUM.pack(zlib.crc32(data))


def _line_of_sum(line: bytes) -> bytes:
    return b"%08x\n" % zlib.crc32(line)


def _decode(data: bytes) -> dict[str, FileSums]:
    state, own_sum, line = data.splitlines(keepends=True)
    if state != WRITTEN or own_sum != _line_of_sum(line):
        raise ValueError("the checksums do not fit their own sum")
    return msgspec.json.decode(line, type=dict[str, FileSums])
