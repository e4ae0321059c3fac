"""The latest stacks that each process has left in a log, whether by Ctrl-C or by a dump of its threads."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from allranks.trace.entries.base import Frame
from allranks.trace.entries.process import Thread
from allranks.trace.logged import LoggedLine

_MAX_PROCESSES = 16_384
_MAX_REMEMBERED = 256  # earlier places of one process


class Occasion(enum.Enum):
    REQUEST = enum.auto()  # a signal, a timer or py-spy, after which the process may go on
    INTERRUPT = enum.auto()
    LOST_PEER = enum.auto()  # it waited for a peer, which may have left because of an interrupt


class GilHolder(NamedTuple):
    """A thread that keeps the main one from running Python."""

    frames: tuple[Frame, ...]
    native: tuple[str, ...]


@dataclass
class Dump:
    """The threads of one process at one moment."""

    line: LoggedLine  # its first
    occasion: Occasion
    main: Thread
    others: tuple[Thread, ...] = ()
    process: str = ""  # tells it from others under the same label: the id of its main thread
    native: tuple[str, ...] = ()  # the functions inside the innermost Python frame of that thread
    is_mixed: bool = False  # it may hold frames of another process
    gil_holder: GilHolder | None = None
    is_by_timer: bool = False
    has_output_after: bool = False  # the process wrote a line of its own next, and so did not stand still

    @property
    def is_of_child(self) -> bool:
        """Whether multiprocessing started the process. That is a rank's worker, unless the ranks are started so."""
        return any(frame.file.endswith("multiprocessing/process.py") for frame in self.main.frames)

    @property
    def place(self) -> int:
        return hash(tuple((frame.file, frame.line) for frame in self.main.frames))


@dataclass
class DumpSeries:
    """The dumps of one process."""

    last: Dump
    since: LoggedLine  # the first of the dumps in a row that show the place of the last
    count: int = 1  # of those
    left: set[int] = field(default_factory=set)  # the places at which it was before

    @property
    def has_returned(self) -> bool:
        """Whether it is at a place that it has left before, as in any loop."""
        return self.last.place in self.left

    def add(self, dump: Dump) -> None:
        if dump.place == self.last.place and not self.last.has_output_after:
            self.count += 1
        else:
            if len(self.left) < _MAX_REMEMBERED:
                self.left.add(self.last.place)
            self.since, self.count = dump.line, 1
        self.last = dump


class Dumps:
    """The series of all processes."""

    def __init__(self) -> None:
        self.series: dict[Hashable, DumpSeries] = {}
        self.read_until: dict[tuple[int, str], int] = {}  # by writer, the number of the last line of a dump
        self.torn: LoggedLine | None = None  # the start of the last dumps that are mixed beyond reading
        self._interrupted: set[Hashable] = set()  # writers, each with its rank
        self.found: list[Dump] = []  # in the piece that is being read, by one format after the other

    def end_piece(self) -> None:
        """Add what was found to the series, in the order of the log."""
        for dump in sorted(self.found, key=lambda dump: dump.line.number):
            self._add(dump)
        self.found.clear()

    def _add(self, dump: Dump) -> None:
        if dump.is_of_child and dump.line.rank is not None:
            return  # it gets the same signals as its rank, and writes under the same label
        if dump.occasion is Occasion.INTERRUPT:
            is_in_cleanup = dump.line.rank is not None or dump.main.frames[-1].function in ("clean_up", "_shutdown")
            writer = dump.line.writer, dump.line.rank
            if is_in_cleanup and writer in self._interrupted:
                return  # only the first Ctrl-C shows where it was
            self._interrupted.add(writer)

        key: Hashable = dump.line.rank
        if key is None:
            key = dump.line.writer, dump.process or (dump.line.number, len(self.series))
        if key not in self.series:
            if len(self.series) < _MAX_PROCESSES:
                self.series[key] = DumpSeries(dump, dump.line)
        elif dump.occasion is not Occasion.LOST_PEER or self.series[key].last.occasion is Occasion.REQUEST:
            self.series[key].add(dump)

    def forget_before(self, begins: Mapping[int, float]) -> None:
        """Forget the dumps before a line of each file."""
        if self.torn and self.torn.number < begins[self.torn.file]:
            self.torn = None
        for key, series in list(self.series.items()):
            if series.last.line.number < begins[series.last.line.file]:
                del self.series[key]
            elif series.since.number < begins[series.since.file]:
                self.series[key] = DumpSeries(series.last, series.last.line)
