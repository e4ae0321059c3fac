"""Read a log file as plain text, however it was compressed, encoded or coloured."""

from __future__ import annotations

import ast
import bz2
import codecs
import gzip
import io
import lzma
import re
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path

from allranks.errors import AllranksError

MAX_BYTES = 16 << 30  # per file, unpacked
BLOCK = 1 << 18
STDIN = Path("-")

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x1b\(B")
_SPACES = re.compile("[ \t\xa0]{2,}|[\t\xa0]")
_STATEMENT = re.compile(r"^(?:import |from \S+ import |def |class |print\()", re.MULTILINE)
_RECORD_START = re.compile(r"r[0-9]+ \| ")


class LogFile:
    """One file, read in pieces of bounded size. The attributes describe it once `pieces` has reached its end."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = "standard input" if path == STDIN else str(path)
        self.empty = True
        self.binary = False  # no error by itself: a log that several hosts write over NFS has runs of zeros
        self.script = False  # Python source, which may quote errors and is not read
        self.damage = ""  # why an archive could not be unpacked to its end
        self.last_line = ""  # set only if no line break ends it

    def pieces(self) -> Iterator[str]:
        """Yield the text in pieces that end at line breaks, so that no record is split."""
        rest = ""
        line_break = ""
        is_whole = True  # `rest` holds the whole file
        for block in self._decoded_blocks():
            if block.strip():
                self.empty = False
            if "\0" in block:
                self.binary = True
            line_break = line_break or _line_break(block)
            rest += block.replace("\r", "\n") if line_break == "\r" else block
            if len(rest) >= BLOCK:
                end = _end_of_piece(rest)
                yield _plain(rest[:end])
                rest = rest[end:]
                is_whole = False
        self.script = is_whole and _is_script(rest)
        rest = "" if self.script else _plain(rest)
        self.last_line = rest.rpartition("\n")[2].strip()
        yield rest

    def _decoded_blocks(self) -> Iterator[str]:
        decoder = None
        size = 0
        for block in self._blocks():
            if decoder is None:
                if block.startswith(b"\x7fELF"):  # a library or a core dump holds the text of many errors
                    self.binary, self.empty = True, False
                    return
                decoder = codecs.getincrementaldecoder(_encoding(block))("replace")
            size += len(block)
            if size > MAX_BYTES:
                raise AllranksError(f"{self.name} holds more than {MAX_BYTES >> 30} GiB. Pass its end: tail -c 1G.")
            yield decoder.decode(block)

    def _blocks(self) -> Iterator[bytes]:
        try:
            with self._open() as file, _unpacked(file) as stream:
                yield from self._read_until_damage(stream)
        except IsADirectoryError:
            raise AllranksError(f"{self.path} is a folder. Pass the log files in it: {self.path}/*") from None
        except OSError as error:
            raise AllranksError(f"Cannot read {self.name}: {error.strerror}. Check the path.") from None

    def _open(self) -> io.BufferedReader:
        if self.path == STDIN:
            return open(0, "rb", closefd=False)
        return open(self.path, "rb")

    def _read_until_damage(self, stream: io.BufferedIOBase) -> Iterator[bytes]:
        """Yield full blocks, however little a pipe or an archive gives at a time."""
        block = bytearray()
        try:
            # Not read(), which would lose all that it had gathered on reaching the end of a cut archive.
            while part := stream.read1(BLOCK):
                block += part
                if len(block) >= BLOCK:
                    yield bytes(block)
                    block.clear()
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            self.damage = str(error)
        yield bytes(block)


def _unpacked(file: io.BufferedReader) -> io.BufferedIOBase:
    """Tell the compression by the file's first bytes, since its name may say nothing."""
    head = file.peek(8)
    if head.startswith(b"\x1f\x8b"):
        return gzip.open(file)
    if head.startswith(b"\xfd7zXZ"):
        return lzma.open(file)
    if re.match(b"BZh[1-9]", head):
        return bz2.open(file)
    return file


def _encoding(first_block: bytes) -> str:
    # PowerShell redirects output as UTF-16.
    if first_block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return "utf-8-sig"


def _is_script(text: str) -> bool:
    if not _STATEMENT.search(text):
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True


def _line_break(first_block: str) -> str:
    """A carriage return mostly redraws a progress bar. Editors do not count it as a line, and so neither do we."""
    if "\r" in first_block and "\n" not in first_block and len(first_block) < BLOCK // 2:
        return "\r"
    return "\n"


def _end_of_piece(text: str) -> int:
    """Cut after the last whole line. A line that is longer than a block is cut before a record, if it has one."""
    end = text.rfind("\n") + 1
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
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", " ")
    if "  " in text or "\t" in text or "\xa0" in text:
        text = _SPACES.sub(" ", text)
    return text
