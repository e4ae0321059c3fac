"""What all entries are made of."""

from __future__ import annotations

from typing import Annotated

import msgspec

# Bounded, so that a damaged number is caught when it is read, and not inside NumPy.
Time = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]  # nanoseconds on the rank's own clock
CellNumber = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
Line = Annotated[int, msgspec.Meta(gt=-(2**31), lt=2**31)]


class Part(msgspec.Struct, frozen=True, omit_defaults=True):
    """A value inside an entry."""


class Entry(Part, tag_field="entry", frozen=True):
    """One line of a journal."""


class Frame(Part, frozen=True):
    file: str
    line: Line
    function: str = ""
    code: str = ""  # the source line, with its indentation
    user: bool = True  # the user's own code, not a library's

    @property
    def file_name(self) -> str:
        """Without its folder, which may differ between hosts."""
        return self.file.rpartition("/")[2]

    def __str__(self) -> str:
        return f"{self.file_name}:{self.line}"

    def with_code(self) -> str:
        """Such as `train.py:12  loss = step(batch)`."""
        return f"{self}  {self.code.strip()}"


def at_line(frame: Frame | None) -> str:
    """Words to append, such as " at train.py:12"; none where the line is unknown."""
    if frame is None:
        return ""
    return f" at {frame}"


def innermost_of_user(frames: tuple[Frame, ...]) -> Frame | None:
    """The first of the frames that is in the user's own code."""
    for frame in frames:
        if frame.user:
            return frame
    return None
