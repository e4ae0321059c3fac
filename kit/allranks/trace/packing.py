"""Compress a long listing, such as a program's instructions, into a short string that fits in a journal."""

from __future__ import annotations

import base64
import zlib
from collections.abc import Iterable

from allranks.verbose import tolerate

_LINE_LIMIT = 300
_SIZE_LIMIT = 8 << 20


def pack(lines: Iterable[str]) -> str:
    """Compress the lines. Very long lines are cut short, and so is a very long listing."""
    data = "\n".join(_shorten(line) for line in lines).encode()
    return base64.b64encode(zlib.compress(data[:_SIZE_LIMIT], level=1)).decode()


def unpack(packed: str) -> list[str]:
    """Return the lines, or none if `packed` is damaged."""
    data = b""
    with tolerate("unpack a listing", ValueError, zlib.error):
        data = zlib.decompressobj().decompress(base64.b64decode(packed), _SIZE_LIMIT)
    return data.decode(errors="replace").splitlines()


def _shorten(line: str) -> str:
    if len(line) <= _LINE_LIMIT:
        return line
    # The checksum keeps two large constants apart.
    return f"{line[:_LINE_LIMIT]}... #{zlib.crc32(line.encode()):08x}"
