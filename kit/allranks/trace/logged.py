"""What a job's log states: its failures, its steps and its MPI calls.

`readers.logs` collects these facts for `Cell.log`, and `diagnosis.logs` weighs them. Files are known by their index.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from allranks.english import label
from allranks.runtimes.calls import MPI4JAX, MayLeave, Purpose, has_purpose, who_may_leave
from allranks.runtimes.messages import Role
from allranks.trace.cause import Cause
from allranks.trace.entries.base import Frame
from allranks.trace.entries.cells import Error
from allranks.trace.records import NOBODY
from allranks.trace.thunks import DeviceProgress

if TYPE_CHECKING:
    from allranks.trace.cell import Cell

COLLECTIVES = tuple(name for name in MPI4JAX if has_purpose(name, Purpose.COLLECTIVE))
SYNCHRONISING = tuple(name for name in COLLECTIVES if who_may_leave(name) is MayLeave.NOBODY)

TICK = 1000  # a log has no clock, so each of its records counts as this many nanoseconds

# Launchers merge stdout and stderr out of order, so this many steps of a rank may stand after its error.
STRAY_STEPS = 2
FINISHED = "finished"  # the step that a line such as `training done` reports
_MAX_STEPS_KEPT = 8  # per writer
_LONG_LOG = 200  # lines

Quote = tuple[int, int, str]  # a file, a line number and its text; a plain tuple, since millions are made


class LoggedLine(NamedTuple):
    """One line. Lines sort in the order of the log."""

    file: int
    number: int
    label: str  # what the launcher put before it, to tell its writer from others
    rank: int | None
    text: str  # without label and timestamp
    whole: str  # with them

    @property
    def writer(self) -> tuple[int, str]:
        return self.file, self.label

    @property
    def place(self) -> tuple[int, int]:
        return self.file, self.number


@dataclass
class LoggedFailure:
    """Something that went wrong, as some lines state it. Whether it is the job's first cause is not decided here."""

    role: Role
    cause: str  # that of the verdict, should it come first; Cause.NONE for what is no finding by itself
    summary: str  # `{ranks}` stands for the culprits
    lines: list[LoggedLine]  # to quote; the first gives its place in the log
    culprits: frozenset[int] = frozenset()
    advice: str = ""
    site: Frame | None = None
    error: Error | None = None  # the exception in its line, with the frames of the traceback
    frame_line: LoggedLine | None = None  # that of the innermost of those frames that is the user's
    progress: DeviceProgress | None = None  # of a GPU on which XLA has given up
    details: Sequence[str] = ()  # sentences that follow the quoted lines
    leaver: int | None = None  # a rank that is known to have left its program while the others went on
    caught: bool = False  # an exception that the program printed, and may have survived
    may_echo: bool = False  # a way to end that a process also takes when it loses a peer
    own_doing: bool = False  # no launcher ends a process in this way
    vague: bool = False  # any other failure of its role says more
    may_be_peers: bool = False  # if several ranks fail so, the one that does not is more likely at fault
    lasts: bool = False  # it holds, however many steps the job goes on to print
    at_exit: bool = False  # a wait for ranks that have not exited
    ends_job: bool = False  # all that fails after it only follows from it
    may_requeue: bool = False  # an end after which Slurm may start the job again by itself

    @property
    def line(self) -> LoggedLine:
        return self.lines[0]

    @property
    def is_crash(self) -> bool:
        return self.cause == Cause.CRASH

    @property
    def is_error(self) -> bool:
        return self.cause == Cause.ERROR

    @property
    def may_be_finding(self) -> bool:
        return self.cause != Cause.NONE

    @property
    def is_exception(self) -> bool:
        """Whether this is an error of the program's own, such as an exception or a wrong argument to MPI."""
        return self.role is Role.ORIGIN and self.is_error

    @property
    def is_interrupt(self) -> bool:
        """Whether this is the traceback of Ctrl-C."""
        return self.error is not None and self.error.type == "KeyboardInterrupt"

    @property
    def ends_attempt(self) -> bool:
        """Whether the scheduler ended the whole job, and not just one of its steps."""
        if self.may_requeue:
            return True
        return self.ends_job and self.is_crash

    @property
    def lacks_its_rank(self) -> bool:
        """Whether this is the error of one process, and the log does not say of which."""
        if self.culprits:
            return False
        return self.is_error and "{ranks}" in self.summary

    @property
    def leavers(self) -> frozenset[int]:
        """The ranks that, by this failure, left their program of their own accord."""
        if self.leaver is not None:
            return frozenset([self.leaver])
        if self.role is Role.LOSS and self.is_error:
            return self.culprits
        return frozenset()

    @property
    def headline(self) -> str:
        """The summary, with the culprits filled in."""
        who = label(self.culprits) if self.culprits else "a process"
        return self.summary.replace("{ranks}", who)


class LoggedSteps:
    """The latest lines such as `step 412`, of each writer and of each file. They show that the job went on."""

    def __init__(self) -> None:
        # By file and label, or None for all labels. For each step, the number of the last line that reports it.
        self._steps: dict[tuple[int, str | None], dict[str, int]] = defaultdict(dict)
        self._first_lines: dict[int, int] = {}  # by file
        self.ranks: set[int] = set()  # that have reported a step

    def add(self, line: LoggedLine, step: str) -> None:
        self._first_lines.setdefault(line.file, line.number)
        for writer in (line.label, None):
            steps = self._steps[line.file, writer]
            steps.pop(step, None)
            steps[step] = line.number
            if len(steps) > _MAX_STEPS_KEPT:
                del steps[next(iter(steps))]
        if line.rank is not None:
            self.ranks.add(line.rank)

    def ran_before(self, line: LoggedLine) -> bool:
        """Whether the log shows the job at work before this line, so that nothing which led to it is cut off."""
        return line.number > min(self._first_lines.get(line.file, _LONG_LOG), _LONG_LOG)

    def after(self, line: LoggedLine, *, of_any_writer: bool) -> int:
        """Count the different steps that were reported after this line, up to a few. To finish counts as two."""
        writer = None if of_any_writer else line.label
        later = [step for step, number in self._steps[line.file, writer].items() if number > line.number]
        return len(later) + later.count(FINISHED)

    def went_on_after(self, line: LoggedLine) -> bool:
        """Whether more steps follow this line, from any writer, than can have come out of order."""
        return self.after(line, of_any_writer=True) > STRAY_STEPS


class Transfer(NamedTuple):
    """One direction of a point-to-point call. A Sendrecv has two."""

    sends: bool
    peer: int
    tag: int
    items: int


class CallSignature(NamedTuple):
    """An MPI function, and all that the log says about its arguments."""

    name: str
    items: int | None = None  # None if the line that states it is lost
    root: int = NOBODY
    transfers: tuple[Transfer, ...] = ()

    @property
    def synchronises(self) -> bool:
        """Whether this is a collective that no rank leaves before all have entered it."""
        return self.name in SYNCHRONISING

    def __str__(self) -> str:
        if self.items == 1:
            return f"MPI_{self.name} of 1 item"
        if self.items:
            return f"MPI_{self.name} of {self.items} items"
        return f"MPI_{self.name}"


@dataclass(slots=True, eq=False)
class LoggedCall:
    """One call on one rank. A log has no clock, so `start` and `end` count its records instead."""

    signature: CallSignature
    id: str
    start: int  # 0 if the first line is lost
    line: Quote  # of its first record
    end: int = 0  # 0 without a "done" line
    code: int = 0  # MPI's error code
    expects_done_line: bool = True  # old versions of mpi4jax write one line per call
    finished: bool = False  # seen or inferred
    position: int = 0  # among its rank's collectives, from 1

    @property
    def awaits_done_line(self) -> bool:
        return self.expects_done_line and not self.end

    @property
    def succeeded(self) -> bool:
        return self.finished and not self.code

    @property
    def met_all_ranks(self) -> bool:
        """Whether its end shows that all ranks had entered it."""
        return self.finished and self.signature.synchronises

    @property
    def time(self) -> int:
        """The start of its record in the cell."""
        return (self.start or self.end) * TICK


@dataclass
class LoggedCalls:
    """The latest MPI calls of each rank, and how much of them the log leaves unknown."""

    by_rank: dict[int, list[LoggedCall]] = field(default_factory=dict)
    errors: list[Quote] = field(default_factory=list)  # the lines on calls that returned an error code
    # With either of these two, calls cannot be compared, and the cell has no records of them.
    shared_ranks: list[int] = field(default_factory=list)  # under whose numbers several processes write
    may_begin_apart: bool = False  # the ranks' lines may begin at different collectives
    lacks_start: bool = False  # of the log
    trimmed: bool = False  # older calls were dropped
    messages_counted: bool = False  # counting began with the job, or at a synchronising call
    receive_unknown: bool = False  # a receive waits, and it is unknown whether its message was sent

    @property
    def are_comparable(self) -> bool:
        return not self.shared_ranks and not self.may_begin_apart

    def open(self) -> dict[int, LoggedCall]:
        """Return the call that each rank is inside of where the log ends."""
        found = {}
        for rank, calls in self.by_rank.items():
            if calls and not calls[-1].finished:
                found[rank] = calls[-1]
        return found

    def reached(self, rank: int) -> int:
        """Return the position of the last collective that a rank has entered, or 0."""
        for call in reversed(self.by_rank[rank]):
            if call.position:
                return call.position
        return 0


@dataclass
class LoggedFile:
    name: str  # as the user gave it
    is_useful: bool  # a format found something in it
    damage: str = ""  # why an archive could not be unpacked to its end
    is_torn: bool = False  # it stops in the middle of a call's line


@dataclass
class EarlierAttempts:
    """What a job wrote before it was requeued."""

    failures: list[LoggedFailure]
    doubtful: list[LoggedFailure]  # those among them that may be the last attempt's


@dataclass
class Log:
    """All the files of one job. Its failures and calls are those of the job's last attempt."""

    files: list[LoggedFile]
    failures: list[LoggedFailure]
    steps: LoggedSteps
    calls: LoggedCalls
    withdrawn_warnings: int = 0  # XLA's, that a thread may be stuck
    earlier: EarlierAttempts | None = None
    recorded: Cell | None = None  # the job by the last states that the agents of `record` have written
    torn_dump: LoggedLine | None = None  # where several processes dumped their stacks into each other's lines
    fallbacks: list[LoggedLine] = field(default_factory=list)  # JAX's warnings that it goes on with CPUs
