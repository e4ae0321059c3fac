"""Decide for how many of a place's calls the names of the operands are looked up, which is slow."""

from __future__ import annotations

NAMED_CALLS = 256  # at most: operands in the wrong order show in the first pass over a pytree
_SAME_NAMES = 8  # a loop that passes the same this often has no operands to swap


class Streak:
    """Counts the look-ups in a row that have found the same."""

    __slots__ = ("_length", "found")

    def __init__(self) -> None:
        self.found: object = None  # by the latest
        self._length = 0

    @property
    def is_settled(self) -> bool:
        """Whether to look no further."""
        return self._length >= _SAME_NAMES

    def add(self, found: object) -> None:
        if found != self.found:
            self.found, self._length = found, 0
        self._length += 1
