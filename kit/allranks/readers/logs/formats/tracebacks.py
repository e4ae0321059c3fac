"""Parse Python's tracebacks, also those of rich and IPython. `python` judges what they mean for the job."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass, field

from allranks.readers.logs.lines import Piece
from allranks.trace.entries import Frame
from allranks.trace.logged import LoggedLine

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
    line: LoggedLine  # that of the exception
    type: str
    message: str
    frames: list[tuple[Frame, LoggedLine]] = field(default_factory=list)  # outermost first
    mixed: bool = False  # another process wrote its own traceback into it

    @property
    def reached_top(self) -> bool:
        """Whether it begins at the top of the program. That of a caught exception begins where it was caught."""
        return not self.frames or self.frames[0][0].function in ("<module>", "_run_module_as_main", "")


def starts(piece: Piece) -> list[LoggedLine]:
    """Return the first line of each traceback. A log whose start is cut off may begin inside one."""
    lines = piece.lines_with([HEADING])
    if piece.first_number > 1:
        return lines
    for line in piece.lines_with(['File "']):
        if line.number <= 4 and _FRAME.match(line.text):
            headings = [*lines, *piece.lines_with([FATAL])]
            if not any(heading < line for heading in headings):
                lines.insert(0, line)
            break
    return lines


def exception_alone(piece: Piece, line: LoggedLine) -> Traceback | None:
    """Read an exception that has no traceback."""
    exception = _EXCEPTION.fullmatch(LOGGER.sub("", line.text))
    if not exception or exception[1] == "Error":
        return None
    return Traceback(line, exception[1], _message(piece, line, exception))


def read_chain(piece: Piece, start: LoggedLine, taken: set[tuple[int, int]]) -> list[Traceback]:
    """Read a traceback, and those of the exceptions that were raised while it was handled.

    `taken` gets the file and number of each line that is used up, so that no other traceback ends in it.
    """
    chain = []
    while traceback := _traceback(piece, start, taken):
        chain.append(traceback)
        taken.add(traceback.line.place)
        heading = _chained_heading(piece, traceback.line)
        if heading is None:
            break
        start = heading
        taken.add(heading.place)
    return chain


def _chained_heading(piece: Piece, exception: LoggedLine) -> LoggedLine | None:
    """Return the start of the next traceback, if the lines between say that it goes on from this exception."""
    is_linked = False
    for line in piece.following(exception, 20):
        if HEADING in line.text:
            return line if is_linked else None
        is_linked |= any(words in line.text for words in _CHAINED)
    return None


def _traceback(piece: Piece, start: LoggedLine, taken: set[tuple[int, int]]) -> Traceback | None:
    prefix = LOGGER.sub("", start.text).partition(HEADING)[0].strip()  # a label that `lines` does not know
    if _EXCEPTION.fullmatch(prefix):  # IPython's heading
        prefix = ""
    frames: list[tuple[Frame, LoggedLine]] = []
    mixed = False
    since_frame = 0
    for line in itertools.chain([start], piece.following(start, _MAX_LINES)):
        text = LOGGER.sub("", line.text).removeprefix(prefix).strip("| ")  # an exception group has a margin
        since_frame += 1
        if frame := _FRAME.search(line.text) or _RICH_FRAME.match(line.text):
            frames.append((Frame(frame[1], int(frame[2]), frame[3] or "", user=not _LIBRARY.search(frame[1])), line))
            since_frame = 0
        elif HEADING in text:
            mixed |= line != start
        elif since_frame > _MAX_STRAYS:
            return None
        elif line.place not in taken:
            exception = _EXCEPTION.fullmatch(text)
            is_past_the_code = bool(frames) and since_frame > 1  # the line after a frame is its code
            if is_past_the_code and not exception:
                exception = _OTHER_EXCEPTION.fullmatch(text)
            if exception:
                return Traceback(line, exception[1], _message(piece, line, exception), frames, mixed)
    return None


def _message(piece: Piece, line: LoggedLine, exception: re.Match[str]) -> str:
    """Return an exception's message. One that ends in a colon goes on in the next line."""
    message = (exception[2] or "").strip()
    if not message.endswith(":"):
        return message
    for later in piece.following(line, 3):
        message = f"{message} {later.text}".strip()
        if not later.text.endswith(":"):
            break
    return message
