"""Parse Python's tracebacks, also those of rich and IPython. `python` judges what they mean for the job."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass, field

from allranks.readers.logs.lines import Line, Piece
from allranks.trace.entries import Frame

HEADING = "Traceback (most recent call last)"  # rich and IPython put no colon after it
FATAL = "Fatal Python error: "  # the frames that follow it are no traceback
_MAX_LINES = 1000
_MAX_STRAYS = 50  # lines without a frame, after which a traceback counts as broken off

LOGGER = re.compile(r"^(?:ERROR|CRITICAL|E[0-9]{4}) [^\]]*\] ")  # some put this before each line of a traceback
_FRAME = re.compile(r'File "([^"]+)", line ([0-9]{1,9})(?:, in (\S+))?')
_RICH_FRAME = re.compile(r"^│ (\S+\.py):([0-9]{1,9}) in ([^\s│]+)?")
# Indentation is often lost, so only its name tells an exception from the lines around it.
_EXCEPTION = re.compile(
    r"((?:[\w<>]+\.)*(?:[A-Z_]\w*)?(?:Error|Exception|Interrupt|Exit|Warning)|\w+\.\w*error)(?::(.*))?"
)
_OTHER_EXCEPTION = re.compile(r"((?:[\w<>]+\.)+_?[A-Z]\w+|(?:[A-Z][a-z]+){2,})(?::(.*))?")
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_LIBRARY = re.compile(r"(?:site|dist)-packages|/lib/python[0-9]|^<|\.pyx$")


@dataclass
class Traceback:
    line: Line  # that of the exception
    type: str
    message: str
    frames: list[tuple[Frame, Line]] = field(default_factory=list)  # outermost first
    mixed: bool = False  # another process wrote its own traceback into it

    @property
    def reached_top(self) -> bool:
        """A traceback begins where the exception was caught, so one that ends a program begins at the top."""
        return not self.frames or self.frames[0][0].function in ("<module>", "_run_module_as_main", "")


def starts(piece: Piece) -> list[Line]:
    """Return the first line of each traceback. A log whose start is cut off may begin inside one."""
    lines = piece.lines_with([HEADING])
    if piece.first_number == 1:
        frames = [line for line in piece.lines_with(['File "']) if line.number <= 4 and _FRAME.match(line.text)]
        if frames and not any(line < frames[0] for line in [*lines, *piece.lines_with([FATAL])]):
            lines.insert(0, frames[0])
    return lines


def exception_alone(piece: Piece, line: Line) -> Traceback | None:
    """Read an exception that has no traceback."""
    exception = _EXCEPTION.fullmatch(LOGGER.sub("", line.text))
    if not exception or exception[1] == "Error":
        return None
    return Traceback(line, exception[1], _message(piece, line, exception))


def read_chain(piece: Piece, start: Line, taken: set[tuple[int, int]]) -> list[Traceback]:
    """Read a traceback, and those of the exceptions that were raised while it was handled.

    `taken` gets the file and number of each line that is used up, so that no other traceback ends in it.
    """
    chain = []
    while traceback := _traceback(piece, start, taken):
        chain.append(traceback)
        taken.add((traceback.line.file, traceback.line.number))
        link = None
        for line in piece.following(traceback.line, 20):
            if HEADING in line.text:
                break
            link = link or any(words in line.text for words in _CHAINED)
        else:
            break
        if not link:
            break
        start = line
        taken.add((line.file, line.number))
    return chain


def _traceback(piece: Piece, start: Line, taken: set[tuple[int, int]]) -> Traceback | None:
    prefix = LOGGER.sub("", start.text).partition(HEADING)[0].strip()  # a label that `lines` does not know
    if _EXCEPTION.fullmatch(prefix):  # IPython's heading
        prefix = ""
    frames: list[tuple[Frame, Line]] = []
    mixed = False
    since_frame = 0
    for line in itertools.chain([start], piece.following(start, _MAX_LINES)):
        text = LOGGER.sub("", line.text).removeprefix(prefix).strip("| ")  # an exception group has a margin
        since_frame += 1
        if frame := _FRAME.search(line.text) or _RICH_FRAME.match(line.text):
            frames.append((Frame(frame[1], int(frame[2]), frame[3] or "", user=not _LIBRARY.search(frame[1])), line))
            since_frame = 0
        elif HEADING in text:
            mixed = mixed or line != start
        elif since_frame > _MAX_STRAYS:
            return None
        elif (line.file, line.number) not in taken:
            exception = _EXCEPTION.fullmatch(text)
            if not exception and frames and since_frame > 1:  # the line after a frame is its code
                exception = _OTHER_EXCEPTION.fullmatch(text)
            if exception:
                return Traceback(line, exception[1], _message(piece, line, exception), frames, mixed)
    return None


def _message(piece: Piece, line: Line, exception: re.Match[str]) -> str:
    """A message that ends in a colon goes on in the next line."""
    message = (exception[2] or "").strip()
    for later in piece.following(line, 3) if message.endswith(":") else ():
        message = f"{message} {later.text}".strip()
        if not later.text.endswith(":"):
            break
    return message
