"""Pass over the exceptions that a program keeps printing, such as those of a loader that skips bad samples.

Parsing a traceback takes a hundred times as long as finding it. But while nothing else fails, a verdict can only rest
on the last of each kind that each process wrote. So a piece that is full of them is held back, until the next pieces
have shown which of its exceptions come again. `formats.python` then reads only the others.

Where nothing shows that they were caught, the first after the last step counts too. So a few pieces are kept for that.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Set
from typing import NamedTuple

from allranks.readers.logs.lines import LineKind, Piece
from allranks.trace.logged import STRAY_STEPS, LoggedLine

_MOST_HELD = 16  # pieces. An exception that takes longer to come again is read each time.
_MOST_KNOWN = 1024
_AROUND_LAST_STEP = STRAY_STEPS + 2  # pieces: one for it and for each step that may be a stray, and the next


class Remainder(NamedTuple):
    """What is left to read of a piece."""

    lines: list[LoggedLine]  # each within a traceback, or an exception by itself
    piece: Piece
    previous: Piece | None  # the piece before it, in which a traceback may begin
    may_be_fatal: bool


class _Held(NamedTuple):
    piece: Piece
    last_lines: Mapping[LineKind, int]
    may_be_fatal: bool


class Flood:
    """The latest pieces of a file, of which the exceptions have yet to be read."""

    def __init__(self) -> None:
        self._held: deque[_Held] = deque()
        self._latest: dict[LineKind, int] = {}  # the last line of each kind in those pieces
        self._previous: Piece | None = None
        self._known: set[str] = set()
        self.around_last_step: deque[Piece] = deque(maxlen=_AROUND_LAST_STEP)  # of those that were skimmed

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    @property
    def is_full(self) -> bool:
        return len(self._held) > _MOST_HELD

    def meets_new(self, traits: Set[str]) -> bool:
        """Remember these traits of exceptions, such as their frames, and return whether any of them is new."""
        if len(self._known) > _MOST_KNOWN or traits <= self._known:
            return False
        self._known |= traits
        return True

    def end(self) -> None:
        """The first exceptions of a later flood are new again."""
        self._known.clear()

    def hold(self, piece: Piece, last_lines: Mapping[LineKind, int], *, may_be_fatal: bool) -> None:
        """Hold the next piece back. `last_lines` has the number of its last line of each kind."""
        self._held.append(_Held(piece, last_lines, may_be_fatal))
        self._latest.update(last_lines)

    def release(self) -> Remainder:
        """Give up the oldest piece, without the lines whose kind has come again."""
        piece, last_lines, may_be_fatal = self._held.popleft()
        numbers = set()
        for kind, number in last_lines.items():
            if self._latest.get(kind) == number:
                del self._latest[kind]
                numbers.add(number)
        lines = [piece.line_numbered(number) for number in sorted(numbers)]
        remainder = Remainder(lines, piece, self._previous, may_be_fatal)
        self._previous = piece if self._held else None
        return remainder
