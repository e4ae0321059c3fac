"""Notice that one run goes on from a checkpoint of the other, and say what it has lost on the way."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from allranks.diagnosis.numbers.gaps import Gaps, matching
from allranks.diagnosis.numbers.runs import Arrays, Run, SketchedCall, by_key
from allranks.trace import sketches

_SAME_STATE = 0.02  # the relative gap up to which state counts as restored, perhaps from a run on another mesh
_NEARER = 0.2  # than at the start


class Loss(enum.Enum):
    """What a resumed run can lack."""

    KEY = "its random key"
    STATE = "its optimiser state"
    COUNT = "its step count"
    WEIGHTS = "a part of its weights"
    PLACE = "its place in the data"
    OTHER = "an input"


@dataclass(frozen=True)
class Resumption:
    """The resumed run's first launch of its step function, and where the whole run is at that point."""

    start: SketchedCall
    whole: Sequence[SketchedCall]  # that function's launches in the other run
    done: int  # how many of them came before the checkpoint. It may be all.
    drift: float
    carried: dict[int, int]  # for each input that is the step before's result, the position of that

    @property
    def is_past_the_end(self) -> bool:
        return self.done == len(self.whole)

    def gaps_at(self, done: int) -> Gaps:
        return _gaps(self.whole, done, self.carried, self.start)

    def loss(self, position: int) -> tuple[Loss, int | None]:
        """What an input that differs is, and the launch of the whole run that had this very value, if any."""
        at_start = self.gaps_at(0)
        array, own = at_start.matching.second[position], int(at_start.matching.in_first[position])
        seen_at = None
        for done in range(len(self.whole)):
            gaps = self.gaps_at(done)
            if gaps.relative[position] <= gaps.matching.floors[position]:
                seen_at = done + 1
                break
        began_at_zero = not sketches.norm(at_start.first[position])
        if array.is_key:
            return Loss.KEY, seen_at
        if at_start.matching.kinds[position][0].size == 1 and not at_start.matching.steps[position]:
            return Loss.COUNT, seen_at
        if own in self.carried:
            return Loss.STATE if began_at_zero and seen_at == 1 else Loss.WEIGHTS, seen_at
        if at_start.matching.kinds[position][0].size > 1 and self._varies(own):
            return Loss.PLACE, seen_at
        return Loss.OTHER, seen_at

    def _varies(self, position: int) -> bool:
        return len({call.inputs.rows[position].tobytes() for call in self.whole}) > 1


def find_resumption(whole: Run, resumed: Run) -> Resumption | None:
    """Try the functions that take their own results, as a training step does, the one with most state first."""
    in_whole, found = by_key(whole.calls), []
    for key, calls in by_key(resumed.calls).items():
        launches = in_whole.get(key, [])
        launches = [each for each in launches if each.shapes == launches[0].shapes]
        if len(launches) > 1 and not calls[0].function.is_of_jax and (resumption := _aligned(launches, calls[0])):
            found.append(resumption)
    return max(found, key=lambda resumption: len(resumption.carried), default=None)


def _aligned(launches: Sequence[SketchedCall], start: SketchedCall) -> Resumption | None:
    """Find the launch whose state matches best. Some of the state may be lost, so the best array decides."""
    carried = {}
    for position, source in enumerate(launches[1].sources):
        if source and source.call is launches[0]:
            carried[position] = source.position
    at_start = _gaps(launches, 0, carried, start)
    is_state = np.isin(at_start.matching.in_first, list(carried)) & (at_start.matching.steps > 0)
    is_state &= (sketches.norm(at_start.second) > 0) & ~at_start.matching.are_unlike
    is_state &= at_start.relative > 2 * at_start.matching.floors  # one that is as at the start tells nothing
    if not is_state.any():
        return None
    gaps = [np.median(_gaps(launches, done, carried, start).relative[is_state]) for done in range(len(launches) + 1)]
    done = int(np.argmin(gaps))
    if gaps[done] > min(_SAME_STATE, _NEARER * gaps[0]):
        return None
    return Resumption(start, launches, done, float(gaps[done]), carried)


def _gaps(launches: Sequence[SketchedCall], done: int, carried: dict[int, int], start: SketchedCall) -> Gaps:
    """Between the inputs of `start`, and those that the whole run has after so many launches."""
    pairs = matching(launches[0].function.inputs, start.function.inputs)
    if done < len(launches):
        return Gaps.between(pairs, launches[done].inputs, start.inputs)
    last = launches[-1]
    rows, are_whole = last.inputs.rows.copy(), np.zeros(len(last.inputs.rows), bool)
    for position, result in carried.items():
        rows[position], are_whole[position] = last.results.rows[result], last.results.are_whole[result]
    return Gaps.between(pairs, Arrays(rows, rows, are_whole), start.inputs)
