"""How much of the gap between two results is explained by rounding, and by the gaps between their inputs.

At some launches a rank measures how far its results move if sums round otherwise, and if the inputs are a little off.
The nudges are several times what rounding really does, so a small margin on top is enough.
"""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from allranks.diagnosis.numbers.pairs import CallPair
from allranks.diagnosis.numbers.runs import Key, SketchedCall
from allranks.trace import sketches

MARGIN = 3
GROWTH = 20  # a drift that has built up lies in the directions that grow, which a random nudge mostly misses
_UNMEASURED_STEPS, _MOST_UNMEASURED = 256, 1 / 8  # the second is for types with few digits
_SUM_NUDGE = 16  # steps, by which the twin moves a sum
_JUMPY = 8  # a result that moves this much more than in proportion has met a threshold, as in relu or argmax
_NUDGED_MARGIN = 10
_NUDGED_LAUNCHES_AHEAD = 3

_Program = tuple[Key, int, int]  # a function, and the ids of what each run has compiled for it


class _Measurement(NamedTuple):
    """Of one launch, with an entry for each pair of results."""

    number: int
    fine: np.ndarray
    coarse: np.ndarray
    norms: np.ndarray


class Allowances:
    """`nudged` pairs the first run with one that was rounded otherwise throughout, if there is one."""

    def __init__(self, pairs: Sequence[CallPair], nudged: Sequence[CallPair] = ()) -> None:
        self._measured: dict[_Program, list[_Measurement]] = defaultdict(list)
        for pair in pairs:
            if measurement := _measurement(pair):
                self._measured[_program(pair)].append(measurement)
        self._carried = _carried_by_nudges(nudged)

    def is_measured(self, pair: CallPair) -> bool:
        return _program(pair) in self._measured

    def has_nudged_run(self, pair: CallPair) -> bool:
        return pair.first in self._carried

    def at_once(self, pair: CallPair) -> np.ndarray:
        """For each result, the gap that rounding makes within this launch, from equal inputs."""
        inputs, results = pair.inputs, pair.results
        floors = results.matching.floors * results.norms
        if self.is_measured(pair):
            return np.asarray(floors + MARGIN * self._nearest(pair).fine)
        if pair.second.function.is_of_jax:  # an operation whose result is small, as a difference, has its inputs' error
            of_inputs = np.max(inputs.matching.steps * inputs.norms, initial=0)
            return np.asarray(MARGIN * (floors + of_inputs))
        step = max(np.max(gaps.matching.steps, initial=0) for gaps in (inputs, results))
        share = min(_UNMEASURED_STEPS * step, _MOST_UNMEASURED)
        return np.asarray(floors + share * results.norms * results.matching.is_float)

    def with_drift(self, pair: CallPair, drifts: np.ndarray) -> np.ndarray:
        """For each result, the gap that is explained if the inputs are apart by these sizes."""
        results, is_measured = pair.results, self.is_measured(pair)
        more = np.zeros(len(results.sizes))
        if drifts.any():
            in_proportion = typical(pair.inputs.shares(drifts)) * results.norms
            handed_on = _from_like_inputs(pair, drifts) if is_measured else _from_any_input(pair, drifts)
            more += GROWTH * (in_proportion + handed_on) * results.matching.is_float
        if is_measured:
            more += self._by_sensitivity(pair, drifts)
        more[results.are_marked_in_one] = 0  # however far the runs have drifted, a NaN in one of them is news
        return np.asarray(self.at_once(pair) + more)

    def over_the_run(self, pair: CallPair, with_drift: np.ndarray) -> np.ndarray:
        """For each result, the gap that the nudged run has shown rounding to build up by then, if there is one."""
        if not self.has_nudged_run(pair):
            return with_drift
        results = pair.results
        shares = self._carried[pair.first][results.matching.in_first]
        allowed = self.at_once(pair) + _NUDGED_MARGIN * shares * results.norms
        # Whole numbers do not creep. That the nudged run has tipped none of them was chance.
        return np.asarray(np.where(results.matching.is_float, allowed, np.maximum(allowed, with_drift)))

    def _by_sensitivity(self, pair: CallPair, drifts: np.ndarray) -> np.ndarray:
        """Scale how far the results moved when the inputs were nudged to how far the inputs are apart now."""
        inputs, nearest = pair.inputs, self._nearest(pair)
        in_nudges = inputs.shares(drifts) / np.maximum(inputs.matching.steps, sketches.COARSE)
        allowed: np.ndarray = GROWTH * typical(in_nudges) * nearest.coarse
        if not drifts.any() and nearest.number == pair.second.number:
            return allowed
        # One element that falls on the other side of a threshold moves the result far, but that is rare.
        finest_step = np.min(inputs.matching.steps, where=inputs.matching.is_float, initial=1)
        if_smooth = nearest.fine * max(1, sketches.COARSE / (_SUM_NUDGE * finest_step))
        is_jumpy = nearest.coarse > _JUMPY * if_smooth
        return np.asarray(allowed + is_jumpy * MARGIN * nearest.coarse)

    def _nearest(self, pair: CallPair) -> _Measurement:
        """The largest of the two measurements before a launch and the next, also in proportion to the norms."""
        measured, norms = self._measured[_program(pair)], pair.results.norms
        if measured[0].number == pair.second.number:
            return measured[0]
        after = bisect.bisect_left(measured, pair.second.number, key=lambda measurement: measurement.number)
        around = measured[max(after - 2, 0) : after + 1]
        fine = coarse = np.zeros(len(norms))
        for each in around:
            growth = np.maximum(1, norms / np.where(each.norms > 0, each.norms, np.inf))
            fine, coarse = np.maximum(fine, growth * each.fine), np.maximum(coarse, growth * each.coarse)
        return _Measurement(around[-1].number, fine, coarse, norms)


def typical(shares: np.ndarray) -> float:
    """The upper quartile of the gaps that are not 0.

    The largest may be mere noise, as is the gradient of a bias before a normalisation.
    """
    if not shares.any():
        return 0.0
    ordered = np.sort(shares[shares > 0])
    return float(ordered[3 * len(ordered) // 4])


def _program(pair: CallPair) -> _Program:
    return pair.second.key, pair.first.function.id, pair.second.function.id


def _measurement(pair: CallPair) -> _Measurement | None:
    results = pair.results
    for call, positions in ((pair.first, results.matching.in_first), (pair.second, results.matching.in_second)):
        rounding = call.rounding
        if rounding and len(rounding.fine) == len(rounding.coarse) == len(call.function.results) > 0:
            fine, coarse = np.array(rounding.fine)[positions], np.array(rounding.coarse)[positions]
            return _Measurement(pair.second.number, fine, coarse, results.norms)
    return None


def _from_any_input(pair: CallPair, drifts: np.ndarray) -> float:
    """The largest gap of an input. On top comes that of a sum over one, which does not grow any further."""
    of_sum = np.max(drifts * np.sqrt(pair.inputs.matching.elements))
    return float(drifts.max() + of_sum / GROWTH)


def _from_like_inputs(pair: CallPair, drifts: np.ndarray) -> np.ndarray:
    """For each result, the largest gap of an input of its shape, since it may be made of that."""
    largest: dict[str, float] = defaultdict(float)
    for array, drift in zip(pair.inputs.matching.second, drifts.tolist()):
        largest[array.shape] = max(largest[array.shape], drift)
    return np.array([largest[array.shape] for array in pair.results.matching.second])


def _carried_by_nudges(nudged: Sequence[CallPair]) -> dict[SketchedCall, np.ndarray]:
    """By launch of the first run: the largest relative gap of each result until a little later."""
    by_program: dict[_Program, list[CallPair]] = defaultdict(list)
    for pair in nudged:
        if len(pair.results.sizes) == len(pair.first.function.results):
            by_program[_program(pair)].append(pair)
    carried = {}
    for pairs in by_program.values():
        largest = np.maximum.accumulate([pair.results.relative for pair in pairs])
        for position, pair in enumerate(pairs):
            carried[pair.first] = largest[min(position + _NUDGED_LAUNCHES_AHEAD, len(pairs) - 1)]
    return carried
