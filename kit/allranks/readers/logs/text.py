"""Read a log file as plain text, in pieces, without its colours."""

from __future__ import annotations

import io
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import webencodings
from xopen import xopen

from allranks.errors import AllranksError
from allranks.readers.logs.interleaving import with_whole_lines

MAX_BYTES = 16 << 30  # per file, unpacked
BLOCK = 1 << 18
STDIN = Path("-")

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x1b\(B")
_SPACES = re.compile("  +")
_RECORD_START = re.compile(r"r[0-9]+ \| ")


class LogFile:
    """One file, read in pieces of bounded size. The attributes describe it once `pieces` has reached its end."""

    def __init__(self, path: Path, url: str = "") -> None:
        self.path = path
        self.name = "standard input" if path == STDIN else str(path)
        if url:  # of which `path` is a copy
            self.name = url
        self.empty = True
        self.damage = ""  # why an archive could not be unpacked to its end
        self.last_line = ""  # set only if no line break ends it

    def pieces(self) -> Iterator[str]:
        """Yield the text in pieces that end at line breaks, so that no record is split."""
        # A byte order mark overrides UTF-8, as in the UTF-16 that PowerShell writes.
        blocks, _ = webencodings.iter_decode(self._blocks(), "utf-8", errors="replace")
        rest = ""
        for block in blocks:
            if block.strip():
                self.empty = False
            rest += block
            if len(rest) >= BLOCK:
                end = _end_of_piece(rest)
                yield _plain(rest[:end])
                rest = rest[end:]
        rest = _plain(rest)
        self.last_line = rest.rpartition("\n")[2].strip()
        yield rest

    def _blocks(self) -> Iterator[bytes]:
        """Yield the unpacked bytes in full blocks, however little a pipe or an archive gives at a time."""
        size = 0
        block = bytearray()
        with self._open() as stream:
            while part := self._read(stream):
                size += len(part)
                if size > MAX_BYTES:
                    limit = f"{MAX_BYTES >> 30} GiB"
                    raise AllranksError(f"{self.name} holds more than {limit}. Pass its end: tail -c 1G.")
                block += part
                if len(block) >= BLOCK:
                    yield bytes(block)
                    block.clear()
        yield bytes(block)

    def _open(self) -> io.BufferedIOBase:
        if self.path.suffix == ".py":  # it may quote errors, which would be taken for a job's
            raise AllranksError(f"{self.name} is a Python script, not a log or a trace. `allranks run` runs it.")
        if self.path == STDIN and sys.stdin is None:
            raise AllranksError("Cannot read standard input: it is closed. Pipe a log into it, or give its path.")
        try:
            return cast(io.BufferedIOBase, xopen(str(self.path), "rb", threads=0))  # 0: no other programs or threads
        except IsADirectoryError:
            raise AllranksError(f"{self.path} is a folder. Pass the log files in it: {self.path}/*") from None
        except OSError as error:
            raise AllranksError(f"Cannot read {self.name}: {error.strerror}. Check the path.") from None

    def _read(self, stream: io.BufferedIOBase) -> bytes:
        try:
            # Not read(), which would lose all that it had gathered on reaching the end of a cut archive.
            return stream.read1(BLOCK)
        except Exception as error:  # each decompressor has a type of its own
            self.damage = str(error)
            return b""


def _end_of_piece(text: str) -> int:
    """Cut after the last whole line. A line that is longer than a block is cut before a record, if it has one."""
    line_end = "\n" if "\n" in text else "\r"
    end = text.rfind(line_end) + 1
    if len(text) - end <= BLOCK:
        return end
    record = _RECORD_START.search(text, len(text) - BLOCK // 2)
    if record:
        return record.start()
    return len(text) - 64  # the end may be the first characters of a record


def _plain(text: str) -> str:
    """Remove colours, and make each run of blanks one space. The checks are much faster than the substitutions."""
    if "\x1b" in text:
        text = _COLOUR.sub("", text)
    if "\n" not in text:
        text = text.replace("\r", "\n")
    elif "\r" in text:
        # Within a line, a carriage return redraws a progress bar. grep does not count it, so neither do we.
        text = text.replace("\r\n", "\n").replace("\r", " ")
    text = with_whole_lines(text)
    text = text.replace("\t", " ").replace("\xa0", " ")
    if "  " in text:
        text = _SPACES.sub(" ", text)
    return text
