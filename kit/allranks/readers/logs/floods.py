"""Pass over the exceptions that a program keeps printing, such as those of a loader that skips bad samples.

Parsing a traceback takes a hundred times as long as finding it. But while nothing else fails, a verdict can only rest
on the last of each kind that each process wrote. So a piece that is full of them is held back, until the next pieces
have shown which of its exceptions come again. `formats.python` then reads only the others.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Set
from typing import NamedTuple

from allranks.readers.logs.lines import LineKind, Piece
from allranks.trace.logged import LoggedLine

_MOST_HELD = 16  # pieces. An exception that takes longer to come again is read each time.
_MOST_TOP_FRAMES = 256


class Remainder(NamedTuple):
    """What is left to read of a piece."""

    lines: list[LoggedLine]  # each within a traceback, or an exception by itself
    piece: Piece
    previous: Piece | None  # the piece before it, in which a traceback may begin


class _Held(NamedTuple):
    piece: Piece
    last_lines: Mapping[LineKind, int]


class Flood:
    """The latest pieces of a file, of which the exceptions have yet to be read."""

    def __init__(self) -> None:
        self._held: deque[_Held] = deque()
        self._latest: dict[LineKind, int] = {}  # the last line of each kind in those pieces
        self._previous: Piece | None = None
        self._top_frames: set[str] = set()

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    @property
    def is_full(self) -> bool:
        return len(self._held) > _MOST_HELD

    def meets_new(self, top_frames: Set[str]) -> bool:
        """Remember these frames at the top of the program, and return whether any of them is new."""
        if len(self._top_frames) > _MOST_TOP_FRAMES or top_frames <= self._top_frames:
            return False
        self._top_frames |= top_frames
        return True

    def hold(self, piece: Piece, last_lines: Mapping[LineKind, int]) -> None:
        """Hold the next piece back. `last_lines` has the number of its last line of each kind."""
        self._held.append(_Held(piece, last_lines))
        self._latest.update(last_lines)

    def release(self) -> Remainder:
        """Give up the oldest piece, without the lines whose kind has come again."""
        piece, last_lines = self._held.popleft()
        numbers = set()
        for kind, number in last_lines.items():
            if self._latest.get(kind) == number:
                del self._latest[kind]
                numbers.add(number)
        remainder = Remainder([piece.line_numbered(number) for number in sorted(numbers)], piece, self._previous)
        self._previous = piece if self._held else None
        return remainder
