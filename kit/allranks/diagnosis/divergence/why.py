"""Why the ranks diverged: the condition that sent them different ways, and the values that it read on each side.

The source gives the conditions that could have decided. The supervisor asks the ranks for their values and stores the
answers in the trace, and those pick the one that did. Nothing here changes a cause or a culprit.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from allranks.diagnosis.divergence.candidates import Fork
from allranks.diagnosis.divergence.readings import ConditionValue, Readings, readings_of
from allranks.diagnosis.faults import Fault
from allranks.diagnosis.pairing.alignment import locate
from allranks.source.influences import counters
from allranks.trace.cause import Cause
from allranks.trace.cell import Cell
from allranks.trace.entries.base import Frame
from allranks.trace.entries.variables import Question
from allranks.trace.records import Kind

_CAUSES = (Cause.ABSENT, Cause.ORDER, Cause.MISMATCH, Cause.PROGRAM, Cause.COMPILE, Cause.CYCLE)
_MOST_VALUES = 6


@dataclass
class Reason:
    """What the verdict shows. It is `certain` if no other condition fits as well."""

    ranks: tuple[int, ...]
    values: list[ConditionValue]
    frame: Frame | None = None  # of the condition; without one, `values` are the scalars that differ
    certain: bool = False


def questions(cell: Cell, cause: str, fault: Fault) -> list[Question]:
    """What to ask the ranks of a fault: each condition that may have decided, and the scalars of each function."""
    if not cell.source.shows_code or not _have_diverged(cause, fault):
        return []
    fork = Fork(cell, fault)
    scopes = []
    for stack in fork.stacks:
        scopes += [Question(frame.file, frame.function, frame.line) for frame in stack]
    return [*fork.candidates(), *dict.fromkeys(scopes)]


def reason(cell: Cell, cause: str, fault: Fault) -> Reason | None:
    """Why the ranks of a fault diverged, going by their answers. None if those say nothing."""
    if not _have_diverged(cause, fault):
        return None
    ranks = tuple(sorted(fault.ranks & cell.ranks.keys()))
    answers = readings_of(cell, [rank for rank in ranks if not _answered_too_early(cell, fault, rank)])
    if not answers:
        return None
    fork = Fork(cell, fault)
    found = _likeliest_condition(fork, ranks, answers)
    says_enough = found.certain and any(value.differs for value in found.values)
    # The two ends of a message differ as a matter of course, so scalars say nothing there without a culprit.
    scalars_may_help = bool(fault.culprits) or not fork.has_messages
    further = []
    if scalars_may_help and not says_enough and not fork.is_past:
        further = fork.differing_scalars(answers)
    elif found.frame and cell.is_whole_program:  # after a cell, the state of its ranks says which are ahead
        counting = counters(locate(cell, found.frame))
        further = [value for value in fork.differing_scalars(answers) if value.name in counting]
    if fork.is_past and says_enough:  # a value that has moved on to the same on all ranks adds nothing
        found.values = [value for value in found.values if value.differs or not value.moved_on]
    shown = {value.name for value in found.values}
    found.values += [value for value in further if value.name not in shown]
    if not found.values:
        return None
    del found.values[_MOST_VALUES:]
    return found


def _answered_too_early(cell: Cell, fault: Fault, rank: int) -> bool:
    """Whether a recorded rank's values are from before it diverged, as are those of a stall that the job got over."""
    seen, call = cell.ranks[rank], fault.calls.get(rank)
    if not cell.recorded or seen.variables is None:
        return False
    moment = seen.variables.call or seen.variables.read_at
    if not moment:
        return False
    if call:
        return moment < call.start
    if seen.variables.call:  # a rank that never came has left the others' way after its calls
        return True
    later = (seen.events["kind"] == Kind.COLLECTIVE) & (seen.events["start"] > moment)
    return bool(later.any())


def _have_diverged(cause: str, fault: Fault) -> bool:
    if cause == Cause.COMPILE and fault.waited is not None:  # it may just be slow
        return False
    return cause in _CAUSES and bool(fault.calls)


def _likeliest_condition(fork: Fork, ranks: tuple[int, ...], answers: Mapping[Question, Readings]) -> Reason:
    """The condition that fits best. If none does, the reason has neither a frame nor values."""
    found = Reason(ranks, [])
    best = None
    rivals = []
    for question, candidate in fork.candidates().items():
        readings = answers.get(question, {})
        values = fork.values(candidate, readings)
        plausibility = fork.weigh(candidate, readings, values)
        if plausibility is None:
            continue
        rivals.append(plausibility)
        if best is None or plausibility >= best:  # of equals, the innermost
            best, found = plausibility, Reason(ranks, values, candidate.frame)
    if best is None:
        return found
    if best.decides_as_read:
        rivals = [rival for rival in rivals if rival.decides_as_read]
    if len(rivals) == 1 and fork.has_several_ways:
        found.certain = best.decides or best.encloses_one_side
    return found
