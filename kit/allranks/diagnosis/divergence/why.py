"""Why the ranks parted: the condition that sent them different ways, and the values that it read on each side.

The source gives the conditions that could have decided. The supervisor asks the ranks for their values and stores the
answers in the trace, and those pick the one that did. Nothing here changes a cause or a culprit.
"""

from __future__ import annotations

import ast
import contextlib
import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from allranks.diagnosis.faults import Cause, Fault
from allranks.diagnosis.pairing.alignment import locate, place_of
from allranks.diagnosis.pairing.callers import as_launched
from allranks.ranges import alike
from allranks.source.clocks import timed_names
from allranks.source.conditions import Condition, assigned_since, conditions, names_in
from allranks.trace import privacy
from allranks.trace.cell import Cell
from allranks.trace.entries import Frame, Question, Reading
from allranks.trace.records import Kind, State

_CAUSES = (Cause.ABSENT, Cause.ORDER, Cause.MISMATCH, Cause.PROGRAM, Cause.COMPILE, Cause.CYCLE)
_MOST_STACKS = 4
_MOST_QUESTIONS = 40
_MOST_VALUES = 6


@dataclass
class ConditionValue:
    """A variable, or another part of a condition, on the ranks that could read it."""

    name: str
    by_rank: Mapping[int, str]
    moved_on: Sequence[int] = ()  # ranks that may have assigned to it since the condition

    @property
    def differs(self) -> bool:
        return len(set(self.by_rank.values())) > 1


@dataclass
class Reason:
    """What the verdict shows. It is `certain` if no other condition fits as well."""

    ranks: tuple[int, ...]
    values: list[ConditionValue]
    frame: Frame | None = None  # of the condition; without one, `values` are the scalars that differ
    certain: bool = False


@dataclass
class _Candidate:
    condition: Condition
    frame: Frame
    arms: dict[int, range] = field(default_factory=dict)  # for each stack that it bears on, `Condition.arm`


class _Fit(NamedTuple):
    """How well a condition explains the sides. The fields stand in order of weight."""

    decides_as_read: bool  # it comes out differently on the two sides, from values that are still current
    decides: bool
    encloses_one_side: bool
    exit_taken: bool  # it guards a jump, and holds on one side
    values_differ: bool
    between_the_lines: bool  # it bears on the line of one side, and not on that of another


def questions(cell: Cell, cause: Cause, fault: Fault) -> list[Question]:
    if not cell.source.shows_code or not _have_parted(cause, fault):
        return []
    sides = _Sides(cell, fault)
    scopes = {Question(frame.file, frame.function, frame.line): None for stack in sides.stacks for frame in stack}
    return [*sides.candidates(), *scopes]


def reason(cell: Cell, cause: Cause, fault: Fault) -> Reason | None:
    ranks = tuple(rank for rank in sorted(fault.ranks) if rank in cell.ranks)
    answers: dict[Question, dict[int, Reading]] = defaultdict(dict)
    for rank in ranks if _have_parted(cause, fault) else ():
        variables = cell.ranks[rank].variables
        for reading in variables.readings if variables else ():
            answers[reading.question][rank] = reading
    if not answers:
        return None
    sides, fitting = _Sides(cell, fault), []
    for question, candidate in sides.candidates().items():
        values = sides.values(candidate, answers[question])
        if fit := sides.fit(candidate, answers[question], values):
            fitting.append((fit, Reason(ranks, values, candidate.frame)))
    found = Reason(ranks, [])
    if fitting:
        best, found = max(reversed(fitting), key=lambda pair: pair[0])  # of equals, the innermost
        rivals = [fit for fit, _ in fitting if fit.decides_as_read or not best.decides_as_read]
        found.certain = len(rivals) == 1 and len(sides.stacks) > 1 and (best.decides or best.encloses_one_side)
    says_enough = found.certain and any(value.differs for value in found.values)
    # The two ends of a message differ as a matter of course, so scalars say nothing there without a culprit.
    if not says_enough and (fault.culprits or not sides.messages):
        shown = {value.name for value in found.values}
        found.values += [value for value in sides.differing_scalars(answers) if value.name not in shown]
    del found.values[_MOST_VALUES:]
    return found if found.values else None


def _have_parted(cause: Cause, fault: Fault) -> bool:
    is_slow_compilation = cause is Cause.COMPILE and fault.waited is not None
    return cause in _CAUSES and bool(fault.calls) and not is_slow_compilation


class _Sides:
    """Where the ranks of a fault stand, and which of them are the `odd` ones."""

    def __init__(self, cell: Cell, fault: Fault) -> None:
        self.cell, self.fault = cell, fault
        calls = as_launched(cell, fault.calls)
        groups = alike(calls, lambda call: (place_of(cell, call.site), call.signature))
        self.odd = set(fault.culprits or sorted(groups, key=len)[0])
        self.messages = any(call.kind in (Kind.SEND, Kind.RECEIVE) for call in fault.calls.values())
        self.stacks = list({calls[ranks[0]].site.frames: None for ranks in groups[:_MOST_STACKS]})
        if fault.site and all(fault.site not in stack for stack in self.stacks):  # the divergence began earlier
            self.stacks.append((fault.site,))
        if fault.ranks - fault.calls.keys():  # some have ended their cell
            self.stacks.append(())

    def candidates(self) -> dict[Question, _Candidate]:
        found: dict[Question, _Candidate] = {}
        for index, stack in enumerate(self.stacks):
            for frame in reversed(stack):
                if frame.function.startswith("<") and frame.function != "<module>":
                    continue  # a lambda or a comprehension, which has no statements of its own
                lines = self.cell.tables.sources.get(frame.file, "").split("\n")
                for condition in conditions(locate(self.cell, frame)):
                    line, text = condition.expression.lineno, ast.unparse(condition.expression)
                    question = Question(frame.file, frame.function, line, text, condition.is_iterable)
                    where = Frame(frame.file, line, frame.function, "".join(lines[line - 1 : line]).rstrip()[:300])
                    found.setdefault(question, _Candidate(condition, where)).arms.setdefault(index, condition.arm)
        return dict(list(found.items())[:_MOST_QUESTIONS])

    def fit(self, candidate: _Candidate, readings: dict[int, Reading], values: list[ConditionValue]) -> _Fit | None:
        """None for a condition that cannot be the one."""
        is_exit = candidate.condition.is_exit
        if len(self.stacks) == 1 and (is_exit or candidate.condition.arm):  # all took the same way to one line
            return None
        between = len({candidate.arms.get(index) for index in range(len(self.stacks))}) > 1
        if candidate.condition.arm and not is_exit:
            came_from_it = [
                self._last_call_was_in(candidate, rank) for rank in self.fault.ranks & self.cell.ranks.keys()
            ]
            if self.messages and any(came_from_it):  # it gives ranks their roles in an exchange, as it should
                return None
            between &= not all(came_from_it)
        differ = any(value.differs for value in values)
        stale = any(value.moved_on for value in values)
        ours, theirs = self._split({rank: reading.outcome for rank, reading in readings.items() if reading.outcome})
        if ours & theirs and not (between and stale):
            return None
        decides = bool(ours and theirs) and ours.isdisjoint(theirs)
        taken = is_exit and not candidate.condition.arm and "True" in ours ^ theirs
        if not (decides or between or (len(self.stacks) > 1 and (differ or taken))):
            return None
        encloses = between and not is_exit and any(candidate.arms.values())
        # Loops of unequal length may still have been left by a jump, so they never outweigh one.
        as_read = decides and not stale and not candidate.condition.is_iterable
        return _Fit(as_read, decides, encloses, taken, differ, between)

    def _last_call_was_in(self, candidate: _Candidate, rank: int) -> bool:
        """Whether a rank completed its last call in the arm of a condition."""
        events = self.cell.ranks[rank].events
        done = events[(events["state"] == State.DONE) & (events["group"] != 0)]
        frames = self.cell.call(rank, done[-1]).site.frames if len(done) else ()
        return any(frame.file == candidate.frame.file and frame.line in candidate.condition.arm for frame in frames)

    def values(self, candidate: _Candidate, readings: dict[int, Reading]) -> list[ConditionValue]:
        at = locate(self.cell, candidate.frame)
        since = functools.cache(lambda line: assigned_since(candidate.condition, at, line))
        assigned = {rank: since(None if self._ran_ahead(rank) else each.line) for rank, each in readings.items()}
        named = _by_name({rank: reading.values for rank, reading in readings.items()})
        inside = _by_name({rank: reading.attributes for rank, reading in readings.items()})
        values = [*named, *(value for value in self._without_times(inside, candidate.frame.file) if value.differs)]
        for value in values:
            names = names_in(value.name)
            value.moved_on = [rank for rank in value.by_rank if names & assigned[rank]]
        return values

    def differing_scalars(self, answers: dict[Question, dict[int, Reading]]) -> list[ConditionValue]:
        """Those that divide the ranks as the fault does. A rank's own number says nothing."""
        found: dict[str, ConditionValue] = {}
        for question, readings in answers.items():
            if question.expression:
                continue
            values = _by_name({rank: reading.values for rank, reading in readings.items()})
            for value in self._without_times(values, question.file):
                ours, theirs = self._split(value.by_rank)
                is_the_rank = all(text == str(rank) for rank, text in value.by_rank.items())
                if ours and len(theirs) == 1 and ours.isdisjoint(theirs) and not is_the_rank:
                    value.moved_on = list(filter(self._ran_ahead, value.by_rank))
                    found.setdefault(value.name, value)
        return list(found.values())

    def _without_times(self, values: list[ConditionValue], file: str) -> list[ConditionValue]:
        timed = timed_names(self.cell.tables.sources.get(file, ""))
        return [value for value in values if value.name not in timed]

    def _split(self, texts: Mapping[int, str]) -> tuple[set[str], set[str]]:
        """Those of the odd ranks, and those of the rest."""
        return {texts[rank] for rank in texts.keys() & self.odd}, {texts[rank] for rank in texts.keys() - self.odd}

    def _ran_ahead(self, rank: int) -> bool:
        """Whether the host had gone on past its call, as it does without the guard and with mpi4jax."""
        call, seen = self.fault.calls.get(rank), self.cell.ranks[rank]
        if call is None:
            return not seen.returned
        queued = (seen.events["kind"] == Kind.PROGRAM) & (seen.events["state"] != State.DONE)
        later = (seen.events["kind"] == Kind.COLLECTIVE) & (seen.events["start"] > call.start)
        return bool(call.state == State.DONE or later.any() or queued.sum() > 1)


def _by_name(values: Mapping[int, Mapping[str, str]]) -> list[ConditionValue]:
    names = dict.fromkeys(name for own in values.values() for name in own)
    found = []
    for name in names:
        texts = {rank: own[name] for rank, own in values.items() if name in own}
        found.append(ConditionValue(name, _rounded(privacy.without_marks(texts))))
    return found


def _rounded(texts: dict[int, str]) -> dict[int, str]:
    """Floats with six digits, unless that would hide a difference."""
    short = dict(texts)
    for rank, text in texts.items():
        with contextlib.suppress(ValueError):
            if "." in text:
                short[rank] = repr(float(f"{float(text):.6g}"))
    return short if len(set(short.values())) == len(set(texts.values())) else texts
