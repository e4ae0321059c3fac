"""What has been found in a job's log files so far. The formats fill it, and the reader turns it into a cell."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from allranks.readers.logs.calls import Calls
from allranks.readers.logs.dumps import Dump, Dumps
from allranks.readers.logs.floods import Flood
from allranks.readers.logs.lines import Piece
from allranks.readers.logs.starts import Starts
from allranks.runtimes.messages import StandingMessages, is_withdrawal
from allranks.trace.last_state.lines import StatePart
from allranks.trace.logged import LoggedFailure, LoggedLine, LoggedSteps

_MAX_FAILURES = 32_768
_MAX_WRITERS = 1024
_MAX_WARNINGS_PER_WRITER = 64


class LoggedPart(NamedTuple):
    """A part of a rank's last state, and the line that holds it."""

    part: StatePart
    line: LoggedLine


class Warnings:
    """One writer's warnings that a thread may be stuck, which XLA withdraws once the wait ends."""

    def __init__(self, rank: int | None) -> None:
        self.rank = rank
        self.messages = StandingMessages()
        self.standing: dict[str, LoggedLine] = {}  # by the message
        self.last_withdrawal = ""

    def add(self, line: LoggedLine) -> None:
        self.messages.add(line.text)
        if is_withdrawal(line.text):
            self.last_withdrawal = line.text
        del self.messages.standing[:-_MAX_WARNINGS_PER_WRITER]
        known = {**self.standing, line.text: line}
        self.standing = {text: known[text] for text in self.messages.standing}


@dataclass
class LogContents:
    """The MPI calls, failures and warnings of one job. Files are known by their index."""

    calls: Calls = field(default_factory=Calls)
    failures: list[LoggedFailure] = field(default_factory=list)
    warnings: dict[tuple[int, str], Warnings] = field(default_factory=dict)  # by writer
    fallbacks: list[LoggedLine] = field(default_factory=list)  # to CPUs
    dumps: Dumps = field(default_factory=Dumps)
    steps: LoggedSteps = field(default_factory=LoggedSteps)
    state_parts: list[LoggedPart] = field(default_factory=list)
    starts: dict[int, Starts] = field(default_factory=dict)  # by file
    exception_lines: set[tuple[int, int]] = field(default_factory=set)  # file and number of those read already
    flood: Flood = field(default_factory=Flood)
    useful_files: set[int] = field(default_factory=set)  # those in which a format found something
    has_mpirun: bool = False  # or another launcher that may itself run under srun

    def add(self, failure: LoggedFailure) -> None:
        """Add a failure that a format has found."""
        self.useful_files.add(failure.line.file)
        self.failures.append(failure)

    def trim(self) -> None:
        """Forget some failures, so that a log of any length fits in memory."""
        while len(self.failures) > _MAX_FAILURES:
            # The cause is near the start if all the rest is its echo, and near the end if the job went on.
            del self.failures[_MAX_FAILURES // 4 : _MAX_FAILURES // 2]

    def forget_exception_lines(self, before: Piece) -> None:
        start = before.file, before.first_number
        self.exception_lines = {place for place in self.exception_lines if place >= start}

    def forget_before(self, begins: Mapping[int, float]) -> list[LoggedFailure]:
        """Take out what comes before a line of each file. Returns the failures among that."""

        def is_kept(line: LoggedLine) -> bool:
            return line.number >= begins[line.file]

        self.calls.forget_before(begins)
        self.dumps.forget_before(begins)
        self.state_parts = [logged for logged in self.state_parts if is_kept(logged.line)]
        self.fallbacks = list(filter(is_kept, self.fallbacks))
        for warnings in self.warnings.values():
            warnings.standing = {text: line for text, line in warnings.standing.items() if is_kept(line)}
        forgotten = [failure for failure in self.failures if not is_kept(failure.line)]
        self.failures = [failure for failure in self.failures if is_kept(failure.line)]
        return forgotten

    def add_dumps(self, dumps: Iterable[Dump]) -> None:
        """Add the stacks of processes."""
        for dump in dumps:
            self.useful_files.add(dump.line.file)
            self.dumps.found.append(dump)

    def add_warning(self, line: LoggedLine) -> None:
        """Add a warning of XLA's that a thread may be stuck, or its withdrawal."""
        self.useful_files.add(line.file)
        if line.writer not in self.warnings and len(self.warnings) < _MAX_WRITERS:
            self.warnings[line.writer] = Warnings(line.rank)
        if line.writer in self.warnings:
            self.warnings[line.writer].add(line)
