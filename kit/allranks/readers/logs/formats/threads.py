"""Dumps of a process's threads: those of py-spy, pytest-timeout and faulthandler, which Abseil uses at SIGTERM."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from allranks.readers.logs.contents import LogContents
from allranks.readers.logs.dumps import Dump, GilHolder, Occasion
from allranks.readers.logs.formats.tracebacks import FRAME
from allranks.readers.logs.interleaving import LoggedFrame, doubtful, untangle
from allranks.readers.logs.libraries import frame_at
from allranks.readers.logs.lines import Piece, first_match, ranks_of
from allranks.trace.entries.base import Frame
from allranks.trace.entries.process import Thread
from allranks.trace.logged import LoggedLine
from allranks.trace.privacy import public_name

SOURCE = "stack dumps (faulthandler, py-spy, pytest-timeout)"

_MAX_LINES = 20_000
_MAX_STRAYS = 30  # lines without a thread or a frame, such as those of py-spy's local variables
_DEEPEST = 100  # faulthandler leaves out further frames
_OUTERMOST_OF_MAIN = ("<module>", "_run_module_as_main", "clean_up", "_shutdown")  # the last two run at exit
_OUTERMOST = (*_OUTERMOST_OF_MAIN, "_bootstrap")

_FAULTHANDLER_THREAD = re.compile(r"(?:[Tt]hread (0x[0-9a-f]+)(?: \[.*\])?|Stack) \(most recent call first\)")
_FAULTHANDLER_FRAME = re.compile(r'File "([^"]+)", line ([0-9]{1,9}) in ([\w<>]+)')
_SCRAP = re.compile(r'File File|", line [0-9,]|hread 0x|most recent call first')
# What a process that stands still may write after a dump: more of it, or the lines of its runtime and its launcher.
_NO_OUTPUT = re.compile(
    r"most recent call|^[^A-Za-z0-9\[]|^Timeout \(|^Extension modules|^Fatal Python|^[WEF][0-9]{4} "
    r"|: [WEF] |CCL |srun|slurmstepd|mpiexec|mpirun|^(?:Aborted|Killed|Terminated|ERROR)"
)
_PY_SPY_THREAD = re.compile(r'Thread (\w+) \((?:idle|active)[\w+]*\)(?:: "(.*)")?$')
_RANK_HEADING = re.compile(r"^[=#*-]{2,}.*?\brank[-_ ]?([0-9]{1,6})\b", re.IGNORECASE)  # of a script that runs py-spy
_PY_SPY_FRAME = re.compile(r"(\S+) \((\S+\.py|<.*>):([0-9]{1,9})\)")
_PY_SPY_NATIVE = re.compile(r"(.+) \((\S+\.(?:so[0-9.]*|c|cc|cpp|h|pyx|pxi))(?::[0-9]+)?\)")
_PYTEST_THREAD = re.compile(r"~ Stack of (.*) \(([0-9]+)\) ~")
_TIMED_OUT = "E Failed: Timeout"
_PYTEST_TITLE = re.compile(r"__+ .* __+")
_PYTEST_ENTRY = re.compile(r"(\S+\.py):([0-9]{1,9}):(?: in (\S+)| \w+)?")
_DEFINITION = re.compile(r"def (\w+)\(")


@dataclass
class _Section:
    """What a dump says of one thread."""

    line: LoggedLine
    id: str
    name: str = ""
    frames: list[Frame] = field(default_factory=list)  # innermost first
    native: list[str] = field(default_factory=list)
    is_mixed: bool = False
    has_gil: bool = False

    @property
    def is_main(self) -> bool:
        if not self.frames:
            return False
        if self.name:
            return self.name == "MainThread"
        return self.frames[-1].function in _OUTERMOST_OF_MAIN or len(self.frames) == _DEEPEST


def read(piece: Piece, contents: LogContents) -> None:
    for start in piece.lines_with(["(most recent call first)"]):
        lines = _passage(piece, start, contents, _FAULTHANDLER_THREAD, _FAULTHANDLER_FRAME)
        if any(map(_is_torn, lines)):
            contents.dumps.torn = start
            contents.useful_files.add(start.file)
        else:
            dumps = list(_of_faulthandler(lines))
            before = piece.preceding(start)
            for dump in dumps:
                dump.is_by_timer = before is not None and "Timeout (" in before.text
                dump.has_output_after = _is_output_next(piece, dump)
            contents.add_dumps(dumps)
    for start in piece.lines_with(["(idle)", "(active"]):
        dumps = list(_of_py_spy(_passage(piece, start, contents, _PY_SPY_THREAD, _PY_SPY_FRAME)))
        for dump in dumps:
            dump.line = _with_rank_of_heading(piece, dump.line)
        contents.add_dumps(dumps)
    for start in piece.lines_with(["~ Stack of "]):
        contents.add_dumps(_of_pytest_timeout(_passage(piece, start, contents, _PYTEST_THREAD, FRAME)))
    for line in piece.lines_with([_TIMED_OUT]):
        if frames := _frames_of_failed_test(piece, line):
            contents.add_dumps([Dump(line, Occasion.REQUEST, Thread("", True, frames))])


def _passage(
    piece: Piece, start: LoggedLine, contents: LogContents, heading: re.Pattern[str], frame: re.Pattern[str]
) -> list[LoggedLine]:
    """Return the writer's lines from a thread's heading, for as long as threads and frames follow. None come twice."""
    read_until = contents.dumps.read_until
    if start.number <= read_until.get(start.writer, 0) or not heading.search(start.text):
        return []
    lines, length = [start], 1
    for line in piece.following(start, _MAX_LINES):
        lines.append(line)
        if frame.search(line.text) or heading.search(line.text):
            length = len(lines)
        elif len(lines) - length > _MAX_STRAYS:
            break
    read_until[start.writer] = lines[length - 1].number
    has_code = frame is FRAME  # which follows the last frame
    return lines[: length + has_code]


def _dumps(sections: Sequence[_Section]) -> Iterator[Dump]:
    """Make a dump of each main thread, with the threads before it."""
    others: list[Thread] = []
    holder = None
    for section in sections:
        thread = Thread(public_name(section.name) if section.name else "", section.is_main, tuple(section.frames))
        if not section.is_main:
            others.append(thread)
            if section.has_gil:
                holder = GilHolder(thread.frames, tuple(section.native))
            continue
        native = tuple(section.native)
        yield Dump(section.line, Occasion.REQUEST, thread, tuple(others), section.id, native, section.is_mixed, holder)
        others, holder = [], None


# faulthandler


def _is_torn(line: LoggedLine) -> bool:
    """Whether processes wrote into each other's frames. faulthandler needs seven writes for one."""
    rest = _FAULTHANDLER_THREAD.sub("", _FAULTHANDLER_FRAME.sub("", line.text))
    return bool(_SCRAP.search(rest)) and ", in " not in rest  # a traceback has that comma


def users_frame_at_fault(piece: Piece, fatal: LoggedLine) -> LoggedFrame | None:
    """Return the user's innermost frame in the thread that got a fatal signal, if that ran Python."""
    is_current = False
    for line in piece.following(fatal, _MAX_LINES):
        if _FAULTHANDLER_THREAD.search(line.text) and not is_current:
            is_current = line.text.startswith("Current thread")
        elif match := _FAULTHANDLER_FRAME.fullmatch(line.text):
            frame = frame_at(match[1], int(match[2]), match[3])
            if is_current and frame.user:
                return LoggedFrame(frame, line)
        elif is_current or line.text[:1].isalpha():
            break
    return None


def _is_output_next(piece: Piece, dump: Dump) -> bool:
    """Whether the program's own output follows a dump. A timer makes dumps of a healthy job too."""
    for line in piece.following(dump.line, _DEEPEST + _MAX_STRAYS):
        if line.text and not line.text.startswith("File "):
            return not _NO_OUTPUT.search(line.text)
    return False


def _of_faulthandler(lines: Sequence[LoggedLine]) -> Iterator[Dump]:
    sections: list[_Section] = []
    written: list[LoggedFrame | None] = []
    is_interleaved = is_within = False
    for line in lines:
        headings = _FAULTHANDLER_THREAD.findall(line.text)
        is_interleaved |= len(headings) + is_within > 1
        sections += [_Section(line, thread) for thread in headings]
        written += [None] * len(headings)
        is_within = bool(headings)  # a thread has begun, and not ended
        for file, number, function in _FAULTHANDLER_FRAME.findall(line.text):
            frame = frame_at(file, int(number), function)
            sections[-1].frames.append(frame)
            written.append(LoggedFrame(frame, line))
            is_within = function not in _OUTERMOST
    if is_interleaved:
        sections = _main_threads(written)
    return _dumps(sections)


def _main_threads(written: Sequence[LoggedFrame | None]) -> list[_Section]:
    """Return the main threads of processes that wrote at the same time. Whose the others are cannot be told."""
    strands = [strand for strand in untangle(written, _is_called_by) if strand.frames]
    strands = [strand for strand in strands if strand.frames[-1].frame.function in _OUTERMOST_OF_MAIN]
    sections = []
    for strand, is_doubtful in zip(strands, doubtful(strands)):
        frames = [logged.frame for logged in strand.frames]
        sections.append(_Section(strand.frames[0].line, "", frames=frames, is_mixed=is_doubtful))
    return sections


def _is_called_by(callee: Frame | None, caller: Frame) -> int:
    if callee is None:
        return 1  # a thread may be in any function
    if callee.function in _OUTERMOST and "runpy" not in caller.file and "importlib" not in caller.file:
        return -1
    return (callee.file == caller.file) + (os.path.dirname(callee.file) == os.path.dirname(caller.file))


# py-spy


def _of_py_spy(lines: Sequence[LoggedLine]) -> Iterator[Dump]:
    sections: list[_Section] = []
    for line in lines:
        if heading := _PY_SPY_THREAD.search(line.text):
            sections.append(_Section(line, heading[1], heading[2] or "", has_gil="+gil)" in line.text))
        elif python := _PY_SPY_FRAME.fullmatch(line.text):
            frame = frame_at(python[2], int(python[3]), python[1].rpartition(".")[2])
            if not frame.user and not frame.file.startswith(("/", "<")):  # py-spy has cut off where it is installed
                frame = replace(frame, file=f".../{frame.file}")
            sections[-1].frames.append(frame)
        elif (native := _PY_SPY_NATIVE.fullmatch(line.text)) and not sections[-1].frames:
            is_address = native[1].startswith("0x")
            sections[-1].native.append(os.path.basename(native[2]) if is_address else native[1])
    return reversed(list(_dumps(sections[::-1])))  # it begins with the main thread


def _with_rank_of_heading(piece: Piece, line: LoggedLine) -> LoggedLine:
    if line.rank is None and (heading := first_match(_RANK_HEADING, piece.before(line, 5))):
        return line._replace(rank=min(ranks_of(heading.match[1]), default=None))
    return line


# pytest-timeout


def _of_pytest_timeout(lines: Sequence[LoggedLine]) -> Iterator[Dump]:
    """Read what its thread method writes."""
    sections: list[_Section] = []
    for line, following in itertools.zip_longest(lines, lines[1:]):
        if heading := _PYTEST_THREAD.search(line.text):
            sections.append(_Section(line, heading[2], heading[1]))
        elif match := FRAME.match(line.text):
            frame = frame_at(match[1], int(match[2]), match[3] or "")
            if following and not FRAME.match(following.text):
                frame = replace(frame, code=following.text)
            sections[-1].frames.insert(0, frame)
    return _dumps(sections)


def _frames_of_failed_test(piece: Piece, failure: LoggedLine) -> tuple[Frame, ...]:
    """Read the traceback in pytest's own style, with which the signal method fails a test."""
    before: list[LoggedLine] = []
    line = piece.preceding(failure)
    while line and not _PYTEST_TITLE.fullmatch(line.text) and _TIMED_OUT not in line.text:
        before.append(line)
        line = piece.preceding(line)
    lines = [*reversed(before), *piece.following(failure, 2)]

    frames: list[Frame] = []
    function = code = ""
    for line, following in itertools.zip_longest(lines, lines[1:]):
        if definition := _DEFINITION.match(line.text):
            function = function or definition[1]
        elif _arrows(line) > _arrows(failure):
            code = line.text.lstrip("> ")
        elif entry := _PYTEST_ENTRY.fullmatch(line.text):
            if entry[3] and following:  # a short entry, whose code follows it
                function, code = entry[3], following.text
            frames.insert(0, replace(frame_at(entry[1], int(entry[2]), function), code=code))
            function = code = ""
    return tuple(frames)


def _arrows(line: LoggedLine) -> int:
    """Count the `>` before a line's text. pytest marks the current line with one, and a mail quotes with more."""
    return line.whole.rstrip().removesuffix(line.text.lstrip("> ")).count(">")
