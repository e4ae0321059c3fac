"""The conditions at which the ranks of a fault may have diverged, and how well each fits the values that they read."""

from __future__ import annotations

import ast
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from allranks.diagnosis.divergence.readings import ConditionValue, Readings, by_name
from allranks.diagnosis.divergence.relevance import Relevance
from allranks.diagnosis.divergence.slips import Slipped
from allranks.diagnosis.faults import Fault
from allranks.diagnosis.forks import first_copies, place_of_frames, shared_depth
from allranks.diagnosis.grouping import differ, variants
from allranks.diagnosis.pairing.alignment import locate, place_of
from allranks.diagnosis.pairing.callers import as_launched
from allranks.source.conditions import Condition, assigned_since, conditions, is_among_arguments, names_in
from allranks.source.influences import counters, reads
from allranks.trace.cell import Cell
from allranks.trace.entries.base import Frame
from allranks.trace.entries.variables import Question
from allranks.trace.records import Kind, State

_MOST_STACKS = 4
_MOST_QUESTIONS = 40
_LONGEST_LINE = 300


@dataclass
class _Candidate:
    """A condition that may have decided."""

    condition: Condition
    frame: Frame
    arms: dict[int, range] = field(default_factory=dict)  # for each stack that it bears on, `Condition.arm`


class _Plausibility(NamedTuple):
    """How well a condition explains the sides. The fields stand in order of weight."""

    decides_as_read: bool  # it comes out differently on the two sides, from values that are still current
    decides: bool
    encloses_one_side: bool
    exit_taken: bool  # it guards a jump, and holds on one side
    values_differ: bool
    between_the_lines: bool  # it bears on the line of one side, and not on that of another


class Fork:
    """Where the ranks of a fault stand, and which of them are the `odd` ones."""

    def __init__(self, cell: Cell, fault: Fault) -> None:
        self.is_past = isinstance(fault, Slipped)  # the ranks have gone on since they diverged
        if isinstance(fault, Slipped):
            ours, theirs = fault.slip.turn
            fault = Fault(culprits=fault.culprits, calls={fault.slip.extra.rank: ours, fault.slip.met.rank: theirs})
        self.cell = cell
        self.fault = fault
        self.has_messages = any(call.is_message for call in fault.calls.values())
        sides = variants(as_launched(cell, fault.calls), lambda call: (place_of(cell, call.site), call.signature))
        self.odd = set(fault.culprits)
        if not self.odd:
            self.odd = set(min(sides, key=lambda side: len(side.ranks)).ranks)

        self._paths = first_copies(cell.tables.sources)
        self.stacks = list(dict.fromkeys(self._in_first_copies(call.site.frames) for _, call in sides[:_MOST_STACKS]))
        if fault.site:
            site = self._in_first_copies([fault.site])
            if all(site[0] not in stack for stack in self.stacks):  # the divergence began earlier
                self.stacks.append(site)
        if fault.ranks - fault.calls.keys():  # some have ended their cell
            self.stacks.append(())
        self.has_several_ways = len(self.stacks) > 1
        self._calls = [call for _, call in sides[:_MOST_STACKS]]

    def _in_first_copies(self, frames: Sequence[Frame]) -> tuple[Frame, ...]:
        return tuple(msgspec.structs.replace(frame, file=self._paths.get(frame.file, frame.file)) for frame in frames)

    def candidates(self) -> dict[Question, _Candidate]:
        """The conditions on the way to any side, outermost first, by the question that asks for each.

        Of too many, those are kept that lie nearest to the frame at which the stacks diverge.
        """
        found: dict[Question, _Candidate] = {}
        distances: dict[Question, int] = {}
        fork = shared_depth([place_of_frames(stack, self.cell.tables.sources) for stack in self.stacks])
        for index, stack in enumerate(self.stacks):
            for depth, frame in enumerate(reversed(stack)):
                for question, candidate in self._candidates_at(frame):
                    known = found.setdefault(question, candidate)
                    known.arms.setdefault(index, candidate.condition.arm)
                    distances.setdefault(question, abs(depth - fork))
        nearest = set(sorted(found, key=distances.__getitem__)[:_MOST_QUESTIONS])
        return {question: candidate for question, candidate in found.items() if question in nearest}

    def _candidates_at(self, frame: Frame) -> Iterator[tuple[Question, _Candidate]]:
        if frame.function.startswith("<") and frame.function != "<module>":
            return  # a lambda or a comprehension, which has no statements of its own
        lines = self.cell.tables.sources.get(frame.file, "").split("\n")
        for condition in conditions(locate(self.cell, frame)):
            if self.has_several_ways and self._only_chooses_arguments(condition, frame):
                continue
            line = condition.expression.lineno
            code = "".join(lines[line - 1 : line]).rstrip()[:_LONGEST_LINE]
            text = ast.unparse(condition.expression)
            question = Question(frame.file, frame.function, line, text, condition.is_iterable)
            yield question, _Candidate(condition, Frame(frame.file, line, frame.function, code))

    def _only_chooses_arguments(self, condition: Condition, frame: Frame) -> bool:
        """Whether all sides on a line stand in a call that has the condition among its own arguments."""
        on_line = [call for call in self._calls if frame in self._in_first_copies(call.site.frames)]
        for call in on_line:
            is_made_here = self._in_first_copies(call.site.frames)[0] == frame and call.site.stack[0].user
            function = call.function.rpartition(".")[2]
            if not is_made_here or not is_among_arguments(condition, locate(self.cell, frame), function):
                return False
        return bool(on_line)

    def weigh(self, candidate: _Candidate, readings: Readings, values: list[ConditionValue]) -> _Plausibility | None:
        """How well a condition explains the sides. None for one that cannot be the reason."""
        condition = candidate.condition
        if not self.has_several_ways and (condition.is_exit or condition.arm):  # all took the same way to one line
            return None
        between_the_lines = differ(map(candidate.arms.get, range(len(self.stacks))))
        if self.is_past:
            if not between_the_lines:  # it only gives the ranks their roles
                return None
        elif condition.arm and not condition.is_exit:
            ranks = self.fault.ranks & self.cell.ranks.keys()
            came_from_it = [self._last_call_was_in(candidate, rank) for rank in ranks]
            if self.has_messages and any(came_from_it):  # it gives ranks their roles in an exchange, as it should
                return None
            if all(came_from_it):
                between_the_lines = False

        is_stale = any(value.moved_on for value in values)
        ours, theirs = self._split({rank: reading.outcome for rank, reading in readings.items() if reading.outcome})
        may_have_differed_then = between_the_lines and is_stale
        if ours & theirs and not may_have_differed_then:
            return None

        decides = bool(ours and theirs) and ours.isdisjoint(theirs)
        guards_a_jump = condition.is_exit and not condition.arm
        exit_taken = guards_a_jump and "True" in ours ^ theirs
        values_differ = any(value.differs for value in values)
        has_a_hint = self.has_several_ways and (values_differ or exit_taken)
        if not (decides or between_the_lines or has_a_hint):
            return None
        return _Plausibility(
            # Loops of unequal length may still have been left by a jump, so they never outweigh one.
            decides_as_read=decides and not is_stale and not condition.is_iterable,
            decides=decides,
            encloses_one_side=between_the_lines and not condition.is_exit and any(candidate.arms.values()),
            exit_taken=exit_taken,
            values_differ=values_differ,
            between_the_lines=between_the_lines,
        )

    def _last_call_was_in(self, candidate: _Candidate, rank: int) -> bool:
        """Whether a rank completed its last call in the arm of a condition."""
        events = self.cell.ranks[rank].events
        done = events[(events["state"] == State.DONE) & (events["group"] != 0)]
        if not len(done):
            return False
        for frame in self._in_first_copies(self.cell.call(rank, done[-1]).site.frames):
            if frame.file == candidate.frame.file and frame.line in candidate.condition.arm:
                return True
        return False

    def values(self, candidate: _Candidate, readings: Readings) -> list[ConditionValue]:
        """What a condition names, and those attributes of its objects that differ and may have counted."""
        values = by_name(readings, lambda reading: reading.values)
        attributes = by_name(readings, lambda reading: reading.attributes)
        if attributes:
            relevance = Relevance(self.cell, reads([candidate.condition.expression]), self._entered())
            values += relevance.among(attributes, candidate.frame.file)

        position = locate(self.cell, candidate.frame)
        assigned_up_to = functools.cache(lambda line: assigned_since(candidate.condition, position, line))
        assigned = {}
        for rank, reading in readings.items():
            assigned[rank] = assigned_up_to(None if self._ran_ahead(rank) else reading.line)
        for value in values:
            names = names_in(value.name)
            value.moved_on = [rank for rank in value.by_rank if names & assigned[rank]]
        return values

    def differing_scalars(self, answers: Mapping[Question, Readings]) -> list[ConditionValue]:
        """The scalars of the functions on the stacks that bear on the fault, and divide the ranks as it does."""
        found: dict[str, ConditionValue] = {}
        relevance = self._relevance_to_stacks()
        on_stacks = {Question(frame.file, frame.function) for frame in itertools.chain(*self.stacks)}
        for question, readings in answers.items():
            if question not in on_stacks:
                continue
            scalars = by_name(readings, lambda reading: reading.values)
            for value in relevance.among(scalars, question.file):
                if self._sets_the_odd_apart(value):
                    value.moved_on = [rank for rank in value.by_rank if self._ran_ahead(rank)]
                    found.setdefault(value.name, value)
        return list(found.values())

    def _sets_the_odd_apart(self, value: ConditionValue) -> bool:
        ours, theirs = self._split(value.by_rank)
        if not ours or len(theirs) != 1 or ours & theirs:
            return False
        # A rank's own number says nothing.
        return any(text != str(rank) for rank, text in value.by_rank.items())

    def _relevance_to_stacks(self) -> Relevance:
        """What flows into the lines on the stacks, and into the conditions on the way to them."""
        names = set()
        for frame in itertools.chain(*self.stacks):
            position = locate(self.cell, frame)
            names |= counters(position) | reads(condition.expression for condition in conditions(position))
            if not self.has_messages:  # the two ends of a message differ as a matter of course
                names |= reads(position.expressions())
        return Relevance(self.cell, names, self._entered())

    def _entered(self) -> set[str]:
        return {frame.function for frame in itertools.chain(*self.stacks)}

    def _split(self, texts: Mapping[int, str]) -> tuple[set[str], set[str]]:
        """The texts of the odd ranks, and those of the rest."""
        ours, theirs = set(), set()
        for rank, text in texts.items():
            if rank in self.odd:
                ours.add(text)
            else:
                theirs.add(text)
        return ours, theirs

    def _ran_ahead(self, rank: int) -> bool:
        """Whether a rank answered after it had gone on past its call, as without the guard and with mpi4jax."""
        call, seen = self.fault.calls.get(rank), self.cell.ranks[rank]
        if call is None:
            return not seen.returned
        if seen.variables and seen.variables.call == call.start:
            return False
        if call.state == State.DONE:
            return True
        queued = (seen.events["kind"] == Kind.PROGRAM) & (seen.events["state"] != State.DONE)
        later = (seen.events["kind"] == Kind.COLLECTIVE) & (seen.events["start"] > call.start)
        return bool(later.any() or queued.sum() > 1)
