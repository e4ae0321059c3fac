"""What a rule is. `precedence` lists all of them."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import Generic, TypeVar

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import Explanation, Fault
from allranks.trace.cell import TRACE, Cell

F = TypeVar("F", bound=Fault)

AS_STATED = ""  # in place of a rule's cause, where it finds `StatedFault`s


class Needs(enum.Enum):
    """The evidence without which a rule is not tried."""

    CALLS = enum.auto()  # each rank's collectives and messages, from a trace or a log
    TRACE = enum.auto()  # more than those: values, deaths, compilations, start-up and exit
    LOG = enum.auto()  # `Cell.log`: the failures that a log states in words
    SIGHTINGS = enum.auto()  # `Cell.sightings`: where the ranks stood while they were watched
    PAIR = enum.auto()  # `Cell.pair`: another run, whose numbers these are compared with

    def are_met_by(self, cell: Cell) -> bool:
        if cell.pair or self is Needs.PAIR:  # each run has had its own verdict
            return cell.pair is not None and self is Needs.PAIR
        if self is Needs.CALLS:
            return cell.source.shows_calls
        if self is Needs.LOG:
            return cell.log is not None
        if self is Needs.SIGHTINGS:
            return cell.sightings is not None
        return cell.source is TRACE


@dataclass
class Rule(Generic[F]):
    """One way in which a cause shows. `find` gives the facts of each fault, and `explain` puts one into words."""

    cause: str
    needs: Needs
    find: Callable[[Evidence], Iterable[F]]
    explain: Callable[[Evidence, F], Explanation]
    _: KW_ONLY
    after_waits: bool = False  # it yields to the rules before it even where those rest on waiting


@dataclass(kw_only=True)
class StatedFault(Fault):
    """A fault whose evidence names its cause, as the line of a log does."""

    cause: str


@dataclass
class Remarks:
    """What a verdict says about evidence that is no trace, besides its findings."""

    notes: list[str] = field(default_factory=list)
    loose_end: str = ""  # completes "no finding, but ..."

    def add(self, note: str, *, loose_end: str = "") -> None:
        self.notes.append(note)
        self.leave_open(loose_end)

    def leave_open(self, loose_end: str) -> None:
        """Keep the first loose end, since a verdict's first line has room for one."""
        if not self.loose_end:
            self.loose_end = loose_end
