"""Which signatures stand for one program, on GPUs where some ranks compile it and others deserialise it."""

from __future__ import annotations


class Outlines:
    """A deserialised executable has no lowered program, and so another signature. Only its outline can be compared."""

    def __init__(self) -> None:
        self._outlines: dict[int, int] = {}  # by signature
        self._deserialised: set[int] = set()

    def add(self, signature: int, outline: int, *, is_deserialised: bool) -> None:
        self._outlines[signature] = outline
        if is_deserialised:
            self._deserialised.add(signature)

    def are_one_program(self, signatures: set[int]) -> bool:
        """Whether these are one compiled program, and any deserialised ones of its outline."""
        if len(signatures - self._deserialised) != 1:
            return False
        return len({self._outlines.get(signature) for signature in signatures}) == 1
