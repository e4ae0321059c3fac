"""The result of a diagnosis, as the views and the supervisor read it."""

from __future__ import annotations

from dataclasses import dataclass, field

from allranks.diagnosis.divergence.why import Reason
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import Explanation
from allranks.diagnosis.state.stacks import MergedStack
from allranks.diagnosis.traffic.tally import Totals
from allranks.trace.cause import Cause
from allranks.trace.entries.base import Frame
from allranks.trace.entries.variables import Question


@dataclass(frozen=True, kw_only=True)
class Finding(Explanation):
    """A fault with its explanation. `Fault` describes the fields that come from it."""

    cause: str
    culprits: tuple[int, ...] = ()
    site: Frame | None = None
    group: int = 0
    position: int | None = None
    waited: float | None = None
    marks: dict[int, int] = field(default_factory=dict)  # by rank: the start time of the record to highlight
    stacks: tuple[MergedStack, ...] = ()
    reason: Reason | None = None
    hosts: dict[int, str] = field(default_factory=dict)  # of the ranks that it blames or shows, where known


@dataclass(frozen=True)
class Waiting:
    """Ranks that wait in the same call for the same peers."""

    ranks: tuple[int, ...]
    awaited: tuple[int, ...]  # empty where all have entered
    what: str
    frame: Frame | None
    seconds: float
    stalled: float  # the part of `seconds` since the awaited ranks last communicated


@dataclass(frozen=True)
class Verdict(Totals):
    evidence: Evidence
    findings: tuple[Finding, ...] = ()  # the root first, then any that involve other ranks only
    notes: tuple[str, ...] = ()
    loose_end: str = ""  # what a verdict without a finding leaves open; completes "no finding, but ..."
    suspicion: Finding | None = None  # what the verdict will be if the ranks keep waiting
    doubts: tuple[str, ...] = ()  # the notes on findings that were held back, since the evidence does not decide
    waiting: tuple[Waiting, ...] = ()
    questions: tuple[Question, ...] = ()  # what to read on live ranks, to say why they diverged

    @property
    def cause(self) -> str:
        return self.findings[0].cause if self.findings else Cause.NONE
