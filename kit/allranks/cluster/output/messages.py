"""Separate a rank's displays from its prints. `protocol.displays` has their form."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from allranks.errors import AllranksError
from allranks.protocol.displays import ClearOutput, Display
from allranks.protocol.message import decode

LARGEST_DISPLAY = 32 << 20


class Splitter:
    """Reads one stream, in chunks that may end anywhere."""

    def __init__(self, marker: str) -> None:
        self._marker = marker.encode()
        self._held = b""  # may be the start of a marker
        self._message: bytearray | None = None

    def split(self, data: bytes) -> Iterator[bytes | Display | ClearOutput]:
        data, self._held = self._held + data, b""
        for index, piece in enumerate(self._hold_back(data).split(self._marker)):
            if index:
                self._message = bytearray()
            if self._message is not None:
                more, ended, piece = piece.partition(b"\n")
                if len(self._message) <= LARGEST_DISPLAY:
                    self._message += more
                if ended:
                    message, self._message = self._message, None
                    yield _decode(message)
            if piece:
                yield piece

    def _hold_back(self, data: bytes) -> bytes:
        for size in range(len(self._marker) - 1, 0, -1):
            if data.endswith(self._marker[:size]):
                self._held = data[-size:]
                return data[:-size]
        return data


def _decode(message: bytearray) -> Display | ClearOutput:
    if len(message) > LARGEST_DISPLAY:
        return Display({"text/plain": f"(a display of more than {LARGEST_DISPLAY >> 20} MB was left out)"})
    with contextlib.suppress(AllranksError):  # native code printed into the middle of it
        decoded = decode(bytes(message))
        if isinstance(decoded, Display | ClearOutput):
            return decoded
    return Display({"text/plain": "(a display was garbled by other output)"})
