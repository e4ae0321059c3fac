"""Parse Python's tracebacks, also those of rich and IPython. `python` says what they mean for the job."""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from allranks.readers.logs.interleaving import LoggedFrame, Strand, doubtful, untangle
from allranks.readers.logs.libraries import frame_at
from allranks.readers.logs.lines import LineKind, Piece, ranks_of, without_numbers
from allranks.trace.entries.base import Frame
from allranks.trace.entries.cells import Error
from allranks.trace.logged import LoggedLine

HEADING = "Traceback (most recent call last)"  # rich and IPython put no colon after it
FATAL = "Fatal Python error: "  # the frames that follow it are no traceback
EXCEPTION_KEYWORDS = ("Error: ", "Exception: ")
_ENDS_OF_TYPES = ("Error", "Exception")
_TOP = ("<module>", "_run_module_as_main")  # the outermost functions of a program
MAX_LINES = 5000
_MAX_STRAYS = 50  # lines without a frame, after which a traceback counts as broken off
_MAX_BETWEEN = 20  # lines between an exception and the traceback of the next in its chain

LOGGER = re.compile(r"^(?:ERROR|CRITICAL|E[0-9]{4}) [^\]]*\] ")  # some put this before each line of a traceback
FRAME = re.compile(r'File "([^"]+)", line ([0-9]{1,9})(?:, in (\S+))?')
_FRAME_TO_THE_END = re.compile(r'File ".*')
_RICH_FRAME = re.compile(r"^│ (\S+\.py):([0-9]{1,9}) in ([^\s│]+)?")
_HEADING_OR_FRAME = re.compile(rf"{re.escape(HEADING)}:?|{FRAME.pattern}")
_DUMPED_FRAME = re.compile(r", line [0-9]+ in ")  # faulthandler's, which is innermost first
# Programs put such words before their own output too, so they count as a rank's label only before frames.
_RANK_IN_LABEL = re.compile(r"\W*(?:rank|proc|process)\W?([0-9]{1,6})\W*", re.IGNORECASE)
_UNDERLINE = re.compile(r"[~^ ]*")
# Indentation is often lost, so only its name tells an exception from the lines around it.
_EXCEPTION = re.compile(
    r"((?:[\w<>]+\.)*(?:[A-Z_]\w*)?(?:Error|Exception|Interrupt|Exit|Warning)|\w+\.\w*error)(?::(.*))?"
)
_OTHER_EXCEPTION = re.compile(r"((?:[\w<>]+\.)+_?[A-Z]\w+|(?:[A-Z][a-z]+){2,})(?::(.*))?")
_NAME_WITHIN = re.compile(r"(?<![ \w])(?:KeyboardInterrupt|(?:[A-Z][A-Za-z]{0,40}?)?(?:Error|Exception)(?=:|[A-Z]))")
_REPEATED = re.compile(r"(.{4,}?)(?: ?\1)+")
_MPICH_STEP = re.compile(r"\S+\([0-9]*\)\.*:")  # a line of its error stack, whose last one has the reason
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")


@dataclass
class Traceback:
    start: LoggedLine
    line: LoggedLine  # that of the exception
    type: str
    message: str
    frames: list[LoggedFrame] = field(default_factory=list)  # outermost first
    is_mixed: bool = False  # it may hold frames of another process, which wrote its own at the same time
    is_among_caught: bool = False  # all the frames that it was mixed with lie below the top of the program

    @property
    def reached_top(self) -> bool:
        """Whether it begins at the top of the program. That of a caught exception begins where it was caught."""
        if not self.frames:  # they may have been dealt to another
            return not self.is_among_caught
        return _is_top(self.frames[0].frame)

    @property
    def error(self) -> Error:
        return Error(self.type, self.message, tuple(logged.frame for logged in reversed(self.frames)))


Chain = list[Traceback]  # an exception, and those that were raised while it was handled


def starts(piece: Piece) -> list[LoggedLine]:
    """Return the first line of each traceback. A log whose start is cut off may begin inside one."""
    lines = piece.lines_with([HEADING])
    if piece.first_number > 1:
        return lines
    for line in piece.lines_with(['File "']):
        if line.number <= 4 and FRAME.match(line.text) and not _DUMPED_FRAME.search(line.text):
            headings = [*lines, *piece.lines_with([FATAL, " Stack of "])]
            if not any(heading < line for heading in headings):
                lines.insert(0, line)
            break
    return lines


def last_headings(piece: Piece) -> dict[LineKind, int]:
    """The number of each writer's last heading. Its kind has the rank, where the program's own label gives one."""

    def kind_of(text: str) -> str:
        named = _RANK_IN_LABEL.fullmatch(_prefix_of(text))
        return f"{HEADING} {named[1]}" if named else HEADING

    return piece.last_lines([HEADING], functools.cache(kind_of))


def last_top_frames(piece: Piece) -> dict[LineKind, int]:
    """The same for each frame at the top of the program, where only some caught exceptions come from."""
    return piece.last_lines([f" in {function}" for function in _TOP], lambda text: text.partition('File "')[2])


def last_exceptions(piece: Piece, telling: Sequence[str]) -> dict[LineKind, int]:
    """The same for each type of exception. Lines with `telling` words are alike only if all but their numbers is."""

    def kind_of(text: str) -> str:
        for word in telling:
            if word in text:
                return without_numbers(text)
        start = LOGGER.sub("", text).partition(":")[0]
        is_type = start.endswith(_ENDS_OF_TYPES) and " " not in start
        return start if is_type else "another line"

    return piece.last_lines([*_ENDS_OF_TYPES, *telling], kind_of)


def distinct_frames(piece: Piece) -> set[str]:
    return set(_FRAME_TO_THE_END.findall(piece.text))


def start_of_chain(line: LoggedLine, earlier: Iterable[LoggedLine], taken: set[tuple[int, int]]) -> LoggedLine | None:
    """Go back from a line to the first heading of its chain. None if there is none that has yet to be read."""
    start = None
    lacks_heading, between = True, 0
    for each in itertools.chain([line], earlier):
        if each.place in taken:
            break
        if lacks_heading:
            if HEADING in each.text and _prefix_of(each.text) in line.text:
                start, lacks_heading, between = each, False, 0
            continue
        between += 1
        if HEADING in each.text or between > _MAX_BETWEEN:
            break
        lacks_heading = any(words in each.text for words in _CHAINED)
    return start


def exception_alone(piece: Piece, line: LoggedLine) -> Traceback | None:
    """Read an exception that has no traceback."""
    exception = _EXCEPTION.fullmatch(LOGGER.sub("", line.text))
    if not exception or exception[1] == "Error":
        return None
    return Traceback(line, line, exception[1], _message(piece, line, exception[2]))


def read_chains(piece: Piece, start: LoggedLine, taken: set[tuple[int, int]]) -> list[Chain]:
    """Read a traceback with its chain, and all that other processes wrote into it under the same label.

    `taken` gets the file and number of each line that is used up, so that no other traceback begins or ends in it.
    """
    passage = _Passage(piece, start, taken)
    for line in itertools.chain([start], piece.following(start, MAX_LINES)):
        if not passage.read(line):
            break
    passage.give_frames()
    return passage.chains


class _Passage:
    """The lines from the start of a traceback until none is open, and none follows in a chain."""

    def __init__(self, piece: Piece, start: LoggedLine, taken: set[tuple[int, int]]) -> None:
        self.chains: list[Chain] = []
        self._piece, self._taken = piece, taken
        self._prefix = _prefix_of(start.text)
        self._is_labelled = _is_label(self._prefix, piece.following(start, _MAX_STRAYS * 10))
        self._rank = start.rank
        if self._is_labelled and start.rank is None and (named := _RANK_IN_LABEL.fullmatch(self._prefix)):
            self._rank = min(ranks_of(named[1]), default=None)
        self._open: list[LoggedLine] = []  # the headings that still lack their exception
        self._ended: list[Chain] = []  # those of `chains` that may go on
        self._linked: list[Chain] = []  # and those that do
        self._strays = 0  # lines since the last heading, frame or exception

        # Since the last moment at which no traceback was open:
        self._written: list[LoggedFrame | None] = []
        self._ends: list[tuple[int, Traceback]] = []  # each with the length of `_written` at that time
        self._is_interleaved = False
        self._code: dict[Frame, str] = {}
        self._lacking_code: deque[Frame] = deque()
        if HEADING not in start.text:
            self._begin(start)

    def read(self, line: LoggedLine) -> bool:
        """Take in the next line. Returns whether the passage may go on."""
        if self._is_labelled and not LOGGER.sub("", line.text).startswith(self._prefix):
            return bool(self._open)
        if line.rank != self._rank:
            line = line._replace(rank=self._rank)
        text = LOGGER.sub("", line.text).removeprefix(self._prefix).strip("| ")  # an exception group has a margin
        self._strays += 1
        if self.chains and not self._open and HEADING in text and not self._linked:
            return False
        if any(words in text for words in _CHAINED):
            if self._ended:
                self._linked.append(self._ended.pop())
        elif rich := _RICH_FRAME.match(line.text):
            self._add_frame(rich, line, has_code=False)
        else:
            self._read_parts(text, line)
        return self._strays <= (_MAX_STRAYS if self._open else _MAX_BETWEEN)

    def _read_parts(self, text: str, line: LoggedLine) -> None:
        """Read the headings and frames in a line, and what stands before them."""
        position = 0
        for part in _HEADING_OR_FRAME.finditer(text):
            if self._is_interleaved:
                self._read_text(text[position : part.start()].strip(), line)
            position = part.end()
            if not part[1]:
                self._begin(line)
            elif not _DUMPED_FRAME.search(text):
                self._add_frame(part, line, has_code=part[1].endswith(".py"))
        if position == 0:
            self._read_text(text, line)

    def _begin(self, heading: LoggedLine) -> None:
        self._is_interleaved |= bool(self._open)
        self._open.append(heading)
        self._written.append(None)
        self._taken.add(heading.place)
        self._strays = 0

    def _add_frame(self, match: re.Match[str], line: LoggedLine, *, has_code: bool) -> None:
        if not self._open:
            return
        frame = frame_at(match[1], int(match[2]), match[3] or "")
        self._written.append(LoggedFrame(frame, line))
        if not self._is_interleaved:
            self._lacking_code.clear()
        if has_code and frame not in self._code:
            self._code[frame] = ""
            self._lacking_code.append(frame)
        self._strays = 0

    def _read_text(self, text: str, line: LoggedLine) -> None:
        """Read what is neither a heading nor a frame: an exception, a line of code, or another's output."""
        if not self._open or _UNDERLINE.fullmatch(text):
            return
        if exceptions := self._exceptions_in(text):
            for name, message in exceptions[: len(self._open)]:
                self._end(Traceback(self._open.pop(), line, name, _message(self._piece, line, message)))
            return
        if not self._is_interleaved:
            if self._lacking_code:
                self._code[self._lacking_code.popleft()] = text
            return
        code = _once(text.strip("~^ "))
        if self._lacking_code and code not in self._code.values():
            self._code[self._lacking_code.popleft()] = code

    def _exceptions_in(self, text: str) -> list[tuple[str, str]]:
        """Return the type and the message of each. An unbuffered Python writes these apart."""
        within = _NAME_WITHIN.search(text) if self._is_interleaved else None
        exception = _EXCEPTION.fullmatch(text)
        if within and (text.count(within[0]) > 1 or not exception):
            message = _once(text.rpartition(within[0])[2].lstrip(": "))
            return [(within[0], message)] * text.count(within[0])
        is_past_the_code = self._written[-1] is not None and self._strays > 1  # the line after a frame is its code
        if is_past_the_code and not exception:
            exception = _OTHER_EXCEPTION.fullmatch(text)
        return [(exception[1], exception[2])] if exception else []

    def _end(self, traceback: Traceback) -> None:
        self._taken.add(traceback.line.place)
        self._ends.append((len(self._written), traceback))
        if self._linked:
            chain = self._linked.pop(0)
        else:
            chain = []
            self.chains.append(chain)
        chain.append(traceback)
        self._ended.append(chain)
        self._strays = 0
        if not self._open:
            self.give_frames()

    def give_frames(self) -> None:
        """Give each exception the stack that had grown last before it."""
        if not self._ends:
            return
        strands = untangle([self._with_code(each) if each else None for each in self._written], _calls)
        chosen: list[Strand] = []
        for length, traceback in self._ends:
            before = [index for index, strand in enumerate(strands) if strand.last < length]
            chosen.append(strands.pop(before[-1] if before else 0))
            traceback.frames = chosen[-1].frames
        messages = {traceback.type: traceback.message for _, traceback in self._ends if traceback.message}
        frames = [logged.frame for logged in self._written if logged]
        are_caught = self._is_interleaved and bool(frames) and not any(map(_is_top, frames))
        for (_, traceback), is_doubtful in zip(self._ends, doubtful(chosen)):
            traceback.is_mixed, traceback.is_among_caught = is_doubtful, are_caught
            if not traceback.message:  # another's line has torn it off
                traceback.message = messages.get(traceback.type, "")
        self._written, self._ends, self._is_interleaved = [], [], False

    def _with_code(self, logged: LoggedFrame) -> LoggedFrame:
        return LoggedFrame(replace(logged.frame, code=self._code.get(logged.frame, "")), logged.line)


def _is_top(frame: Frame) -> bool:
    return frame.function in (*_TOP, "")


def _prefix_of(text: str) -> str:
    """Return what stands before a heading. That may be a label which `lines` does not know."""
    prefix, heading, _ = LOGGER.sub("", text).partition(HEADING)
    if not heading or _EXCEPTION.fullmatch(prefix.strip()):  # IPython's begins with the exception's type
        return ""
    return prefix.strip()


def _is_label(prefix: str, later: Iterable[LoggedLine]) -> bool:
    """Whether frames have the prefix too. Otherwise it is what was in the line before, such as a progress bar."""
    return bool(prefix) and any(f'{prefix} File "' in line.text for line in later)


def _calls(caller: Frame | None, callee: Frame) -> int:
    """Return how much speaks for a call from one frame to another."""
    if caller is None:
        return 0
    name = "import " if callee.function == "<module>" else callee.function.rpartition(".")[2]
    if name in caller.code:
        return 2
    return int(os.path.dirname(caller.file) == os.path.dirname(callee.file))


def _once(text: str) -> str:
    """Return what several processes have written after each other into one line."""
    repeated = _REPEATED.fullmatch(text)
    return repeated[1] if repeated else text


def _message(piece: Piece, line: LoggedLine, first_part: str | None) -> str:
    """Return an exception's message. One that ends in a colon goes on in the next line."""
    message = (first_part or "").strip()
    if not message.endswith(":"):
        return message
    if message.endswith("error stack:"):
        stack = itertools.takewhile(_MPICH_STEP.match, (later.text for later in piece.following(line, 12)))
        return " ".join([message, *stack])
    for later in piece.following(line, 3):
        message = f"{message} {later.text}".strip()
        if not later.text.endswith(":"):
            break
    return message
