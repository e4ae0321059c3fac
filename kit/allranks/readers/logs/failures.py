"""A failure as a log tells of it. The formats find failures, and `precedence` picks the one to report."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from allranks.diagnosis.faults import Cause
from allranks.english import label
from allranks.ranges import MAX_RANKS
from allranks.readers.logs.lines import Line
from allranks.runtimes.messages import Role
from allranks.trace.entries import Frame

_MAX_HEADLINE = 160


@dataclass
class Failure:
    role: Role
    cause: Cause  # NONE for what is no finding by itself
    summary: str  # `{ranks}` stands for the culprits
    lines: list[Line]  # the first gives its place in the log
    culprits: frozenset[int] = frozenset()
    advice: str = ""
    site: Frame | None = None
    leaver: int | None = None  # a rank that is known to have left its program while the others went on
    caught: bool = False  # an exception that the program printed, and may have survived
    may_echo: bool = False  # a way to end that a process also takes when it loses a peer
    own_doing: bool = False  # no launcher ends a process in this way
    vague: bool = False  # any other failure of its role says more
    ends_job: bool = False  # all that fails after it only follows from it
    may_requeue: bool = False  # an end after which Slurm may start the job again by itself

    @property
    def ends_attempt(self) -> bool:
        """Whether the scheduler ended the whole job, and not just one of its steps."""
        return self.may_requeue or (self.ends_job and self.cause is Cause.CRASH)

    @property
    def line(self) -> Line:
        return self.lines[0]

    @property
    def is_exception(self) -> bool:
        """Whether this is an error of the program's own, such as an exception or a wrong argument to MPI."""
        return self.role is Role.ORIGIN and self.cause is Cause.ERROR

    @property
    def leavers(self) -> frozenset[int]:
        """The ranks that, by this failure, left their program of their own accord."""
        if self.leaver is not None:
            return frozenset([self.leaver])
        if self.role is Role.LOSS and self.cause is Cause.ERROR:
            return self.culprits
        return frozenset()

    @property
    def headline(self) -> str:
        return self.summary.replace("{ranks}", label(self.culprits) if self.culprits else "a process")


def ranks_of(*numbers: str | int | None) -> frozenset[int]:
    """Return those of the numbers that are given and can be ranks."""
    return frozenset(int(number) for number in numbers if number is not None and int(number) < MAX_RANKS)


def shortened(text: str, limit: int = _MAX_HEADLINE) -> str:
    return text if len(text) <= limit else text[:limit].rstrip() + " ..."


def first_match(pattern: re.Pattern[str], lines: Iterable[Line]) -> tuple[re.Match[str], Line] | None:
    for line in lines:
        if match := pattern.search(line.text):
            return match, line
    return None
