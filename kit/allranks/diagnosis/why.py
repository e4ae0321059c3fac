"""Why the ranks parted: the condition that sent them different ways, and the values that it read on each side.

The source gives the conditions that could have decided. The supervisor asks the ranks for their values and stores the
answers in the trace, and those pick the one that did. Nothing here changes a cause or a culprit.
"""

from __future__ import annotations

import ast
import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from allranks.diagnosis.alignment import locate, place_of
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import Cause, Fault
from allranks.source.conditions import Condition, assigned_since, conditions, names_in
from allranks.trace.cell import Cell
from allranks.trace.entries import Frame, Question, Reading
from allranks.trace.ranges import alike
from allranks.trace.records import Kind, State

_CAUSES = (Cause.ABSENT, Cause.ORDER, Cause.MISMATCH, Cause.PROGRAM, Cause.COMPILE, Cause.CYCLE)
_MOST_STACKS = 4
_MOST_QUESTIONS = 40
_MOST_VALUES = 6


@dataclass(frozen=True)
class Value:
    """A variable, or another part of a condition, on the ranks that could read it."""

    name: str
    by_rank: Mapping[int, str]
    moved_on: tuple[int, ...] = ()  # ranks that may have assigned to it since the condition

    @property
    def differs(self) -> bool:
        return len(set(self.by_rank.values())) > 1


@dataclass(frozen=True)
class Reason:
    ranks: tuple[int, ...]
    values: list[Value]
    frame: Frame | None = None  # of the condition; without one, `values` are the scalars that differ
    certain: bool = False


@dataclass
class _Candidate:
    condition: Condition
    frame: Frame
    arms: dict[int, int] = field(default_factory=dict)  # for each stack that it bears on, `Condition.arm`


def questions(evidence: Evidence, cause: Cause, fault: Fault) -> list[Question]:
    if cause not in _CAUSES:
        return []
    frames = (frame for stack in _stacks(evidence.cell, fault) for frame in stack)
    scopes = dict.fromkeys(Question(frame.file, frame.function) for frame in frames)
    return [*_candidates(evidence.cell, fault), *scopes]


def reason(evidence: Evidence, cause: Cause, fault: Fault) -> Reason | None:
    cell = evidence.cell
    ranks = tuple(rank for rank in sorted(fault.ranks) if rank in cell.ranks)
    answers: dict[Question, dict[int, Reading]] = {}
    for rank in ranks if cause in _CAUSES else ():
        variables = cell.ranks[rank].variables
        for reading in variables.readings if variables else ():
            answers.setdefault(reading.question, {})[rank] = reading
    if not answers:
        return None
    odd = _odd_side(cell, fault)
    found: list[tuple[tuple[bool, ...], int, Frame, list[Value]]] = []
    for question, candidate in _candidates(cell, fault).items():
        if weighed := _weigh(cell, fault, odd, candidate, answers.get(question, {})):
            found.append((weighed[0], len(found), candidate.frame, weighed[1]))
    scalars = _differing_scalars(answers, odd, fault)
    if not found:
        return Reason(ranks, scalars) if scalars else None
    (certain, *_), _, frame, values = max(found, key=lambda each: each[:2])
    if not any(value.differs for value in values):
        values += [value for value in scalars if value.name not in {shown.name for shown in values}]
    return Reason(ranks, values[:_MOST_VALUES], frame, certain) if values else None


def _stacks(cell: Cell, fault: Fault) -> list[tuple[Frame, ...]]:
    """Where the sides stand. One that has ended its cell has an empty stack."""
    groups = alike(fault.calls, lambda call: place_of(cell, call.site))[:_MOST_STACKS]
    stacks = [fault.calls[ranks[0]].site.frames for ranks in groups]
    if fault.site and all(fault.site not in stack for stack in stacks):  # the divergence began earlier
        stacks.append((fault.site,))
    return stacks if fault.calls.keys() >= fault.ranks else [*stacks, ()]


def _candidates(cell: Cell, fault: Fault) -> dict[Question, _Candidate]:
    found: dict[Question, _Candidate] = {}
    for index, stack in enumerate(_stacks(cell, fault)):
        for frame in reversed(stack):
            if frame.function.startswith("<") and frame.function != "<module>":
                continue  # a lambda or a comprehension, which has no statements of its own
            lines = cell.tables.sources.get(frame.file, "").split("\n")
            for condition in conditions(locate(cell, frame)):
                line, text = condition.expression.lineno, ast.unparse(condition.expression)
                question = Question(frame.file, frame.function, line, text, condition.is_iterable)
                where = Frame(frame.file, line, frame.function, "".join(lines[line - 1 : line]).rstrip()[:300])
                found.setdefault(question, _Candidate(condition, where)).arms.setdefault(index, condition.arm)
    return dict(list(found.items())[:_MOST_QUESTIONS])


def _odd_side(cell: Cell, fault: Fault) -> set[int]:
    if fault.culprits:
        return set(fault.culprits)
    sides = alike(fault.calls, lambda call: (place_of(cell, call.site), call.signature))
    return set(sorted(sides, key=len)[0] if sides else ())


def _weigh(
    cell: Cell, fault: Fault, odd: set[int], candidate: _Candidate, readings: dict[int, Reading]
) -> tuple[tuple[bool, ...], list[Value]] | None:
    """How well a condition explains the sides, starting with whether for certain, and its values."""
    stacks = _stacks(cell, fault)
    arms = {candidate.arms.get(index) for index in range(len(stacks))}
    in_the_code = len(arms) > 1  # it stands between the sides' lines
    values = list(_values(cell, fault, candidate, readings))
    differ = any(value.differs for value in values)
    stale = any(value.differs and value.moved_on for value in values)
    ours = {reading.outcome for rank, reading in readings.items() if rank in odd} - {""}
    theirs = {reading.outcome for rank, reading in readings.items() if rank not in odd} - {""}
    decides = bool(ours and theirs) and ours.isdisjoint(theirs)
    if ours & theirs and not (in_the_code and stale):
        return None
    taken = candidate.condition.is_exit and "True" in ours ^ theirs
    if not (decides or in_the_code or (len(stacks) > 1 and (differ or taken))):
        return None
    encloses_one_side = in_the_code and not candidate.condition.is_exit and any(candidate.arms.values())
    return (decides or encloses_one_side, decides and not stale, decides, taken, differ, in_the_code), values


def _values(cell: Cell, fault: Fault, candidate: _Candidate, readings: dict[int, Reading]) -> Iterator[Value]:
    since = functools.cache(functools.partial(assigned_since, candidate.condition, locate(cell, candidate.frame)))
    assigned = {rank: since(None if _ran_ahead(cell, fault, rank) else each.line) for rank, each in readings.items()}
    named = _by_name({rank: reading.values for rank, reading in readings.items()})
    inside = _by_name({rank: reading.attributes for rank, reading in readings.items()})
    for value in [*named, *(value for value in inside if value.differs)]:
        names = names_in(value.name)
        yield Value(value.name, value.by_rank, tuple(r for r in value.by_rank if names & assigned[r]))


def _ran_ahead(cell: Cell, fault: Fault, rank: int) -> bool:
    """Whether the host had gone on past its call, as it does without the guard and with mpi4jax."""
    if rank not in fault.calls:
        return not cell.ranks[rank].returned
    events = cell.ranks[rank].events
    queued = (events["kind"] == Kind.PROGRAM) & (events["state"] != State.DONE)
    later = (events["kind"] == Kind.COLLECTIVE) & (events["start"] > fault.calls[rank].start)
    return bool(later.any() or queued.sum() > 1)


def _differing_scalars(answers: dict[Question, dict[int, Reading]], odd: set[int], fault: Fault) -> list[Value]:
    """Those that divide the ranks as the fault does. A rank's own number says nothing."""
    found: dict[str, Value] = {}
    for question, readings in answers.items():
        for value in [] if question.expression else _by_name({r: each.values for r, each in readings.items()}):
            ours = {text for rank, text in value.by_rank.items() if rank in odd}
            theirs = {text for rank, text in value.by_rank.items() if rank not in odd}
            divides = ours and ours.isdisjoint(theirs) and (len(theirs) == 1 or not fault.culprits)
            if divides and value.differs and any(text != str(rank) for rank, text in value.by_rank.items()):
                found.setdefault(value.name, value)
    return list(found.values())[:_MOST_VALUES]


def _by_name(values: Mapping[int, Mapping[str, str]]) -> list[Value]:
    names = dict.fromkeys(name for own in values.values() for name in own)
    return [Value(name, _rounded({r: own[name] for r, own in values.items() if name in own})) for name in names]


def _rounded(texts: dict[int, str]) -> dict[int, str]:
    """Floats with six digits, unless that would hide a difference."""
    short = dict(texts)
    for rank, text in texts.items():
        with contextlib.suppress(ValueError):
            if "." in text:
                short[rank] = repr(float(f"{float(text):.6g}"))
    return short if len(set(short.values())) == len(set(texts.values())) else texts
