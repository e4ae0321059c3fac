"""Say what a resumed run has lost. What an input is follows from its numbers and its use, never from its name."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from allranks.diagnosis.faults import Explanation
from allranks.diagnosis.numbers.outcome import FirstDifference, Point, Ruling, percent
from allranks.diagnosis.numbers.pairs import CallPair
from allranks.diagnosis.numbers.resumption import Resumption, Track
from allranks.diagnosis.numbers.wording import quoted
from allranks.english import listed
from allranks.trace import sketches

_DRIFTS = 10  # times the state's usual drift, by which a single array may be off
_MOST_DRIFT = 0.1
_OTHER_DATA = 0.01  # the relative gap from which a batch is another one
_ALL_EQUAL = 0.999  # of the total that an array of its norm has if all its elements are equal
_HALF = 0.45  # of the state, or more, belongs to an optimiser that has any


class Loss(enum.Enum):
    """What a resumed run can lack."""

    OPTIMISER = "its optimiser state"
    STATE = "a part of its state"
    COUNT = "its step count"
    KEY = "its random key"
    PLACE = "its place in the data"


_ADVICE = {
    Loss.OPTIMISER: "Save and restore the optimiser's state with the weights.",
    Loss.STATE: "Save and restore all of the state that the step returns.",
    Loss.COUNT: "Save and restore the step's number, and any other count.",
    Loss.KEY: "Save and restore the random key, and any count that is folded into it.",
    Loss.PLACE: "Save the loader's position with the checkpoint, or skip the batches that were used.",
}


class _Input(NamedTuple):
    """Of a function's first launch in the resumed run."""

    track: Track
    position: int

    @property
    def name(self) -> str:
        return self.track.start.function.inputs[self.position].name

    @property
    def row(self) -> np.ndarray:
        return np.asarray(self.track.start.inputs.rows[self.position])

    @property
    def gap(self) -> float:
        """From what the whole run has at the checkpoint; NaN if that is unknown."""
        return float(self.track.gaps[self.track.done, self.position])

    @property
    def seen_after(self) -> list[int]:
        """After how many launches the whole run had this very value."""
        return list(np.flatnonzero(self.track.gaps[:, self.position] <= self.track.exact[self.position]))

    @property
    def is_as_at_start(self) -> bool:
        return bool(self.track.gaps[0, self.position] <= self.track.exact[self.position])

    @property
    def varies(self) -> bool:
        """In the whole run."""
        gaps = self.track.gaps[:, self.position]
        return bool(np.fmax.reduce(gaps) - np.fmin.reduce(gaps) > self.track.exact[self.position])

    @property
    def is_state(self) -> bool:
        return bool(self.track.is_state[self.position])

    @property
    def is_float_array(self) -> bool:
        return bool(self.track.is_float[self.position] and self.track.sizes[self.position] > 1)

    @property
    def is_reset(self) -> bool:
        """Whether it is as at the start, where all its elements were equal."""
        root = np.sqrt(self.track.sizes[self.position])
        return self.is_as_at_start and bool(
            abs(self.row[sketches.TOTAL]) >= _ALL_EQUAL * root * sketches.norm(self.row)
        )

    @property
    def is_random(self) -> bool:
        """Whether it is a key, a count for one, or numbers that were just drawn."""
        launch = self.track.start
        arrays, source = [launch.function.inputs[self.position]], launch.sources[self.position]
        if source and source.call.function.is_of_jax and not self.is_state:
            arrays += source.call.function.inputs
        return any(array.is_key or array.is_seed for array in arrays)


class Restoration:
    """How well a run was restored. `which` of the runs is the resumed one."""

    def __init__(self, resumption: Resumption, which: str) -> None:
        self._resumption, self._which = resumption, which
        step = resumption.step
        self._after = f"launch {step.whole[step.done - 1].number:,} of {step.whole[0].function.name}"
        self._lost: dict[Loss, list[_Input]] = {loss: [] for loss in Loss}
        self._unexplained: list[_Input] = []
        for each in self._differing():
            losses = self._losses(each)
            if not losses or not self._is_sure(each):
                self._unexplained.append(each)
                continue
            for loss in losses:
                self._lost[loss].append(each)
        for track in resumption.tracks:
            self._find_optimiser(track)

    def ruling(self) -> Ruling | None:
        """None if the launches after the checkpoint have to tell."""
        if any(self._lost.values()):
            return Ruling(self._difference())
        if self._resumption.step.is_past_the_end:
            return Ruling(loose_end="the other run ends at the checkpoint, so only the restored state was compared")
        if self._resumption.drift and self._unexplained:
            names = self._unexplained_names()
            return Ruling(
                loose_end=f"the restored state is only near the other run's, and they differ there in {names}"
            )
        return None

    def notes(self) -> Iterator[str]:
        yield f"The {self._which} run resumes the other after {self._after}. Only their steps are compared."
        if drift := self._resumption.drift:
            yield f"Its state is off by {percent(drift)}, as if the checkpoint were of another run."
        if self._unexplained and self._resumption.step.is_past_the_end:
            yield (
                f"Check {self._unexplained_names()}: the other run cannot show what is right there. Data that begins "
                "again from its first batch is right only with a new epoch."
            )

    def point(self) -> Point:
        """The gap at the checkpoint."""
        return Point(self._after, self._resumption.step.start.frame, self._resumption.drift, 0)

    def _unexplained_names(self) -> str:
        return listed([each.name for each in self._unexplained], 3)

    def _differing(self) -> Iterator[_Input]:
        """Leave out what a launch within the step has made, and what another one has for its state."""
        tracks = self._resumption.tracks
        launches = {launch for track in tracks for launch in track.resumed}
        state = {row.tobytes() for track in tracks for row in track.start.inputs.rows[track.is_state]}
        for track in tracks:
            for position, source in enumerate(track.start.sources):
                each = _Input(track, position)
                is_elsewhere = not each.is_state and each.row.any() and each.row.tobytes() in state
                if not (source and source.call in launches) and not is_elsewhere and self._differs(each):
                    yield each

    def _differs(self, each: _Input) -> bool:
        track, position = each
        if np.isnan(each.gap):  # then it is suspect if it begins again, though the whole run never went back
            return track.is_past_the_end and each.varies and each.seen_after == [0]
        allowance = self._allowances(track)[position]
        if each.gap <= allowance or each.is_state:
            return bool(each.gap > allowance)
        gaps = CallPair(track.whole[track.done], track.start).inputs
        own = int(np.searchsorted(gaps.matching.in_second, position))
        return not gaps.is_reordered(own, max(allowance, gaps.matching.floors[own]) * gaps.norms[own])

    def _allowances(self, track: Track) -> np.ndarray:
        return np.asarray(track.exact + track.is_float * min(_DRIFTS * self._resumption.drift, _MOST_DRIFT))

    def _is_sure(self, each: _Input) -> bool:
        if np.isnan(each.gap):  # the data may begin again by right, with a new epoch
            return each.is_random
        if not self._resumption.drift:
            return True
        # The alignment may be off by a step or more, and the checkpoint may lie behind the other run's end.
        is_at_the_end = each.track.done >= len(each.track.whole) - 1
        return each.is_as_at_start and (each.is_state or each.is_random or not is_at_the_end)

    def _losses(self, each: _Input) -> list[Loss]:
        """None for an input that may differ by right, or by a change of the code. Its results will tell."""
        track, position = each
        is_number = track.sizes[position] == 1 and not track.is_float[position]
        losses = []
        if each.is_random:
            losses.append(Loss.KEY)
        if is_number and track.start.function.inputs[position].is_index and each.varies:
            losses.append(Loss.PLACE)
        if losses:
            return losses
        if is_number and (each.is_state or each.seen_after):
            return [Loss.COUNT]
        if each.is_state:
            return [Loss.STATE]
        if track.sizes[position] > 1 and each.varies and (each.seen_after or self._is_new_batch(each)):
            return [Loss.PLACE]
        return []

    def _is_new_batch(self, each: _Input) -> bool:
        """As opposed to a gradient, or to whatever else the step's earlier launches lead to."""
        track, position = each
        shapes = track.start.shapes[0]
        if track is not self._resumption.tracks[0] or not each.gap > _OTHER_DATA:
            return False
        is_like_state = any(shape == shapes[position] for shape, is_state in zip(shapes, track.is_state) if is_state)
        return shapes[position] in track.whole[track.done].shapes[0] and not is_like_state

    def _find_optimiser(self, track: Track) -> None:
        """Its state begins with equal elements, as a bias may too. But it has an array or more for each weight."""
        reset = [each for each in self._lost[Loss.STATE] if each.track is track and each.is_reset]
        arrays = [each for each in reset if each.is_float_array]
        if not arrays or not any(call.function.has_gradient for call in track.start.run.calls):
            return
        state = [_Input(track, position) for position in np.flatnonzero(track.is_state).tolist()]
        moving = [each for each in state if each.is_float_array and each.varies]
        if len(arrays) < _HALF * len(moving) and _elements(arrays) < _HALF * _elements(moving):
            return
        counts = [each for each in self._lost[Loss.COUNT] if each.track is track and each.is_state]
        self._lost[Loss.OPTIMISER] += reset + counts
        moved = {*reset, *counts}
        for loss in (Loss.STATE, Loss.COUNT):
            self._lost[loss] = [each for each in self._lost[loss] if each not in moved]

    def _difference(self) -> FirstDifference:
        losses = [loss for loss in Loss if self._lost[loss]]
        track = self._lost[losses[0]][0].track
        details = [*quoted(track.start.frame), f"  It goes on where the other run is after {self._after}, except for"]
        for loss in losses:
            details.append(f"    {loss.value}: {_described(self._lost[loss])}")
        *others, last = [loss.value for loss in losses]
        summary = f"the resumed run has lost {last}"
        if others:
            summary = f"the resumed run has lost {', '.join(others)} and {last}"
        words = Explanation(summary, (), details, "\n".join(_ADVICE[loss] for loss in losses))
        title = f"launch {track.start.number:,} of {track.start.name}"
        return FirstDifference(words, track.start.frame, title, list(self._points(track)))

    def _points(self, track: Track) -> Iterator[Point]:
        lost = {each for inputs in self._lost.values() for each in inputs}
        for position, (array, allowance) in enumerate(zip(track.start.function.inputs, self._allowances(track))):
            each = _Input(track, position)
            if each in lost or not np.isnan(each.gap):
                gap = float(np.nan_to_num(each.gap, nan=1))
                yield Point(array.name, track.start.frame, gap, float(allowance), array.shape, each in lost)


def _elements(inputs: Sequence[_Input]) -> float:
    return float(sum(each.track.sizes[each.position] for each in inputs))


def _described(inputs: Sequence[_Input]) -> str:
    words = listed(list(dict.fromkeys(each.name for each in inputs)), 3)
    whole = inputs[0].track.whole
    seen_after = set.intersection(*(set(each.seen_after) for each in inputs)) - {len(whole)}
    if seen_after:
        words += f", as at launch {whole[min(seen_after)].number:,} of the other run"
    return words
