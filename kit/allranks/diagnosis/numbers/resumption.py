"""Notice that one run goes on from a checkpoint of the other, and align the two there."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from allranks.diagnosis.numbers.gaps import Gaps, kind_of
from allranks.diagnosis.numbers.pairs import CallPair, counterparts
from allranks.diagnosis.numbers.runs import Arrays, SketchedCall, by_key
from allranks.trace import sketches

_SAME_STATE = 0.02  # the relative gap up to which state counts as restored, perhaps from a run on another mesh
_NEARER = 0.2  # than at the start
_SMALL_STEP = 0.25  # of its norm. Weights change by less in one step.
_RECENT = 16  # launches, which show how an input changes
_MOST_WARM_UPS = 3


@dataclass(eq=False)
class Track:
    """One function's launches in both runs. Arrays have an entry for each input of the resumed run's first."""

    whole: Sequence[SketchedCall]
    resumed: Sequence[SketchedCall]
    done: int = 0  # how many launches of the whole run came before the checkpoint. It may be all.

    def __post_init__(self) -> None:
        self.start = self.resumed[0]
        kinds = [kind_of(array.shape) for array in self.start.function.inputs]
        self.sizes = np.array([kind.size for kind in kinds], float)
        self.is_float = np.array([kind.step > 0 for kind in kinds], bool)
        self.exact = np.array([2 * kind.blur for kind in kinds])  # the largest gap between sketches of one array

    @property
    def is_past_the_end(self) -> bool:
        return self.done == len(self.whole)

    @functools.cached_property
    def gaps(self) -> np.ndarray:
        """With a row for each number of launches done: how far the whole run's inputs are off. NaN if unknown."""
        return np.array([self.gaps_after(done) for done in range(len(self.whole) + 1)])

    def gaps_after(self, done: int) -> np.ndarray:
        if done < len(self.whole):
            gaps = CallPair(self.whole[done], self.start).inputs
        else:
            gaps = Gaps.between(self._last.inputs.matching, self._next_inputs(), self.start.inputs)
        row = np.full(len(self.sizes), np.nan)
        row[gaps.matching.in_second] = np.where(gaps.are_known, gaps.relative, np.nan)
        return row

    @functools.cached_property
    def is_state(self) -> np.ndarray:
        """Which inputs come from the step before, either as they are or through an optimiser outside `jit`."""
        in_whole = _moves_steadily(self.whole[-_RECENT:])
        in_whole[list(self._carried)] = True
        is_state, pairs = np.zeros(len(self.sizes), bool), self._last.inputs.matching
        is_state[pairs.in_second] = in_whole[pairs.in_first]
        return is_state

    @functools.cached_property
    def _last(self) -> CallPair:
        return CallPair(self.whole[-1], self.start)

    @functools.cached_property
    def _carried(self) -> dict[int, int]:
        if len(self.whole) < 2:
            return {}
        return _handed_on(*self.whole[-2:])

    def _next_inputs(self) -> Arrays:
        """Those of the launch that would follow the whole run's last, as far as they are known."""
        last, earlier = self.whole[-1], self.whole[-2:][0]
        rows, are_known = last.inputs.rows.copy(), np.zeros(len(last.inputs.rows), bool)
        if len(earlier.function.results) == len(last.function.results):
            for position, result in self._carried.items():
                rows[position], are_known[position] = last.results.rows[result], last.results.are_whole[result]
        return Arrays(rows, rows, are_known)


@dataclass(frozen=True)
class Resumption:
    step: Track  # of the function whose state shows where the checkpoint was taken
    tracks: Sequence[Track]  # of all that are launched in each step, in their order
    drift: float  # of the restored state. It is 0 if the checkpoint is of this very run.

    def in_shared_steps(self, launches: Sequence[SketchedCall]) -> list[SketchedCall]:
        """Those in the steps that both runs make. All else may differ by right, such as a mean over a run's losses."""
        shared: set[SketchedCall] = set()
        for track in self.tracks:
            for pair in zip(track.whole[track.done :], track.resumed):
                shared.update(pair)
        return [launch for launch in launches if launch in shared]


def find_resumption(whole: Sequence[SketchedCall], resumed: Sequence[SketchedCall]) -> Resumption | None:
    """Given both runs' launches. Of the functions that have a state, that with the largest decides."""
    in_resumed, tracks = by_key(resumed), []
    for key, launches in counterparts(by_key(whole), in_resumed).items():
        if launches and not launches[0].function.is_of_jax:
            tracks.append(Track(_without_warm_up(launches), _without_warm_up(in_resumed[key])))
    for step in sorted(tracks, key=lambda track: -track.sizes[track.is_state].sum()):
        if checkpoint := _checkpoint(step):
            step.done, drift = checkpoint
            return Resumption(step, _around(step, tracks, whole, resumed), drift)
    return None


def _checkpoint(track: Track) -> tuple[int, float] | None:
    """After how many launches the state matches best, and its drift there. A part of it may be lost."""
    is_telling = track.is_state & track.is_float & (sketches.norm(track.start.inputs.rows) > 0)
    if np.any(is_telling & (track.sizes > 1)):  # a single number may match by chance
        is_telling &= track.sizes > 1
    is_telling &= track.gaps_after(0) > 10 * track.exact
    if not is_telling.any():
        return None
    gaps = np.nan_to_num(track.gaps[:, is_telling], nan=1)
    is_exact = gaps <= track.exact[is_telling]
    if is_exact.any():
        counts = is_exact.sum(axis=1)
        done = _with_most_inputs(track, counts == counts.max())
        is_near = ~is_exact.any(axis=0) & (gaps[done] <= _SAME_STATE)
        return done, float(gaps[done].max(where=is_near, initial=0))
    medians = np.median(gaps, axis=1)
    if medians.min() > min(_SAME_STATE, _NEARER * medians[0]):
        return None
    done = _with_most_inputs(track, medians <= 2 * medians.min())
    return done, float(medians[done])


def _with_most_inputs(track: Track, is_candidate: np.ndarray) -> int:
    """State may stand still, as while gradients accumulate. Then the other inputs decide."""
    equal = (track.gaps <= track.exact).sum(axis=1)
    return int(np.argmax(np.where(is_candidate, equal, -1)))


def _around(
    step: Track, tracks: Sequence[Track], whole: Sequence[SketchedCall], resumed: Sequence[SketchedCall]
) -> list[Track]:
    """The step, and the functions that are launched equally often from each of its launches to the next."""
    steps_before = _steps_before(whole, step.whole) | _steps_before(resumed, step.resumed)
    found = [step]
    for track in tracks:
        in_whole, in_resumed = (Counter(map(steps_before.get, calls)) for calls in (track.whole, track.resumed))
        counts = {in_whole[done] for done in range(1, len(step.whole))}
        counts |= {in_resumed[done] for done in range(1, len(step.resumed))}
        if track is step or len(counts) != 1 or counts == {0}:
            continue
        [count] = counts
        ahead = min(count, in_whole[0], in_resumed[0])  # of the step's own launch, as a gradient is of an update
        done = in_whole[0] + step.done * count - ahead
        launches = track.resumed[in_resumed[0] - ahead :]
        if launches and done <= len(track.whole):
            found.append(Track(track.whole, launches, done))
    order = {call: position for position, call in enumerate(resumed)}
    return sorted(found, key=lambda track: order[track.start])


def _steps_before(calls: Sequence[SketchedCall], steps: Sequence[SketchedCall]) -> dict[SketchedCall, int]:
    counts, done = {}, 0
    for call in calls:
        counts[call] = done
        if done < len(steps) and call is steps[done]:
            done += 1
    return counts


def _without_warm_up(launches: Sequence[SketchedCall]) -> Sequence[SketchedCall]:
    """Leave out the first launches, if what they compute is thrown away while a later one hands it on."""
    for number, (launch, following) in enumerate(itertools.pairwise(launches[: _MOST_WARM_UPS + 2])):
        inputs, computed = {row.tobytes() for row in launch.inputs.rows}, set()
        for position, (array, row) in enumerate(zip(launch.function.results, launch.results.rows)):
            kind = kind_of(array.shape)
            if kind.step and kind.size > 1 and row.tobytes() not in inputs:
                computed.add(position)
        if not computed or computed.intersection(_handed_on(launch, following).values()):
            return launches[number:]
    return launches


def _handed_on(earlier: SketchedCall, later: SketchedCall) -> dict[int, int]:
    """For each input that is a result of the earlier launch, also by way of the host: the position of that."""
    results = {}
    for position, (array, row) in enumerate(zip(earlier.function.results, earlier.results.rows)):
        results[array.shape, row.tobytes()] = position
    found = {}
    for position, (array, row) in enumerate(zip(later.function.inputs, later.inputs.rows)):
        if (array.shape, row.tobytes()) in results:
            found[position] = results[array.shape, row.tobytes()]
    return found


def _moves_steadily(launches: Sequence[SketchedCall]) -> np.ndarray:
    """Which inputs of the last launch get far in small steps, as weights do and batches do not."""
    rows = np.array([each.inputs.rows for each in launches if each.function.id == launches[-1].function.id])
    if len(rows) < 2:
        return np.zeros(rows.shape[1], bool)
    step = np.median(sketches.distance(rows[:-1], rows[1:]), axis=0)
    is_array = np.array([kind_of(array.shape).size > 1 for array in launches[-1].function.inputs], bool)
    is_small = step < _SMALL_STEP * sketches.norm(rows[-1])
    return np.asarray(is_array & is_small & (sketches.distance(rows[0], rows[-1]) > 2 * step))
