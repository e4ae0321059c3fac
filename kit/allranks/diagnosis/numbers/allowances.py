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

from allranks.diagnosis.numbers.gaps import Gaps
from allranks.diagnosis.numbers.pairs import CallPair
from allranks.diagnosis.numbers.runs import Key, SketchedCall
from allranks.trace import sketches

MARGIN = 3
GROWTH = 20  # a drift that has built up lies in the directions that grow, which a random nudge mostly misses
_UNMEASURED_STEPS = 256  # of a type with many digits. Of one with few, an eighth is allowed.
_JUMPY = 8  # a result that moves this much more than in proportion has met a threshold, as in relu or argmax
_NUDGED_MARGIN = 10
_NUDGED_LAUNCHES_AHEAD = 3


class _Measurement(NamedTuple):
    """Of one launch, with an entry for each pair of results."""

    number: int
    fine: np.ndarray
    coarse: np.ndarray
    norms: np.ndarray


class Allowances:
    """`nudged` pairs the first run with one that was rounded otherwise throughout, if there is one."""

    def __init__(self, pairs: Sequence[CallPair], nudged: Sequence[CallPair] = ()) -> None:
        self._measured: dict[tuple[Key, int], list[_Measurement]] = defaultdict(list)
        for pair in pairs:
            if measurement := _measurement(pair):
                self._measured[_program(pair)].append(measurement)
        self._carried = _carried_by_nudges(nudged)

    def is_measured(self, pair: CallPair) -> bool:
        return _program(pair) in self._measured

    def at_once(self, pair: CallPair) -> np.ndarray:
        """For each result, the gap that rounding makes within this launch, from equal inputs."""
        results = pair.results
        floors = results.matching.floors * results.norms
        if self.is_measured(pair):
            return np.asarray(MARGIN * self._nearest(pair).fine + floors)
        if pair.second.function.is_of_jax:  # an operation whose result is small, as a difference, has its inputs' error
            inputs = pair.inputs
            return np.asarray(MARGIN * floors + np.max(inputs.matching.steps * inputs.norms, initial=0) * MARGIN)
        step = max(np.max(gaps.matching.steps, initial=0) for gaps in (pair.inputs, results))
        return np.asarray(floors + min(_UNMEASURED_STEPS * step, 1 / 8) * results.norms * (results.matching.steps > 0))

    def with_drift(self, pair: CallPair, drifts: np.ndarray) -> np.ndarray:
        """For each result, the gap that is explained if the inputs are apart by these sizes."""
        inputs, results = pair.inputs, pair.results
        allowed = self.at_once(pair)
        is_float = results.matching.steps > 0
        if drifts.any():
            allowed = allowed + GROWTH * is_float * (typical(inputs.shares(drifts)) * results.norms)
            allowed += GROWTH * is_float * _handed_on(pair, drifts, by_shape=self.is_measured(pair))
        if not self.is_measured(pair):
            return allowed
        nearest = self._nearest(pair)
        in_nudges = inputs.shares(drifts) / np.maximum(inputs.matching.steps, sketches.COARSE)
        allowed = allowed + GROWTH * typical(in_nudges) * nearest.coarse
        if drifts.any() or nearest.number != pair.second.number:
            # One element that falls on the other side of a threshold moves the result far, but that is rare.
            steps = np.min(inputs.matching.steps, where=inputs.matching.steps > 0, initial=1)
            in_proportion = nearest.fine * max(1, sketches.COARSE / (16 * steps))
            allowed = allowed + np.where(nearest.coarse > _JUMPY * in_proportion, MARGIN * nearest.coarse, 0)
        return np.asarray(allowed)

    def over_the_run(self, pair: CallPair) -> np.ndarray | None:
        """For each result, the gap that the nudged run has shown rounding to build up by then."""
        carried = self._carried.get(pair.first)
        if carried is None:
            return None
        shares = carried[pair.results.matching.in_first]
        return np.asarray(self.at_once(pair) + _NUDGED_MARGIN * shares * pair.results.norms)

    def _nearest(self, pair: CallPair) -> _Measurement:
        """The larger of the measurements before and after a launch, also in proportion to the results' norms."""
        measured = self._measured[_program(pair)]
        after = bisect.bisect_left(measured, pair.second.number, key=lambda measurement: measurement.number)
        if after < len(measured) and measured[after].number == pair.second.number and after == 0:
            return measured[0]
        around = measured[max(after - 2, 0) : after + 1]
        scales = [np.maximum(1, pair.results.norms / np.where(each.norms > 0, each.norms, np.inf)) for each in around]
        fine = np.max([each.fine * scale for each, scale in zip(around, scales)], axis=0)
        coarse = np.max([each.coarse * scale for each, scale in zip(around, scales)], axis=0)
        return _Measurement(around[-1].number, fine, coarse, pair.results.norms)


def typical(shares: np.ndarray) -> float:
    """Of the arrays that differ at all. A few are mere noise, as is the gradient of a bias before a normalisation."""
    if not shares.any():
        return 0.0
    ordered = np.sort(shares[shares > 0])
    return float(ordered[3 * len(ordered) // 4])


def drifts_of(gaps: Gaps) -> np.ndarray:
    """The gaps that the sketches' own error does not explain."""
    return np.where(gaps.relative > gaps.matching.blurs, gaps.sizes, 0)


def _program(pair: CallPair) -> tuple[Key, int]:
    return pair.second.key, hash((pair.first.function.id, pair.second.function.id))


def _measurement(pair: CallPair) -> _Measurement | None:
    results = pair.results
    for call, positions in ((pair.first, results.matching.in_first), (pair.second, results.matching.in_second)):
        rounding = call.rounding
        if rounding and len(rounding.fine) == len(rounding.coarse) == len(call.function.results) > 0:
            fine, coarse = np.array(rounding.fine)[positions], np.array(rounding.coarse)[positions]
            return _Measurement(pair.second.number, fine, coarse, results.norms)
    return None


def _handed_on(pair: CallPair, drifts: np.ndarray, *, by_shape: bool) -> np.ndarray:
    """For each result, the largest gap of an input that it may be made of: one of its shape, or else any."""
    if not by_shape:
        sizes = np.sqrt([kind.size for kind, _ in pair.inputs.matching.kinds])
        return np.full(len(pair.results.sizes), np.max(drifts * sizes) / GROWTH + drifts.max())
    largest: dict[str, float] = defaultdict(float)
    for array, drift in zip(pair.inputs.matching.second, drifts.tolist()):
        largest[array.shape] = max(largest[array.shape], drift)
    return np.array([largest[array.shape] for array in pair.results.matching.second])


def _carried_by_nudges(nudged: Sequence[CallPair]) -> dict[SketchedCall, np.ndarray]:
    """By launch of the first run: the largest relative gap of each result until a little later."""
    by_program: dict[tuple[Key, int], list[CallPair]] = defaultdict(list)
    for pair in nudged:
        if len(pair.results.sizes) == len(pair.first.function.results):
            by_program[_program(pair)].append(pair)
    carried = {}
    for pairs in by_program.values():
        largest = np.maximum.accumulate([pair.results.relative for pair in pairs])
        for position, pair in enumerate(pairs):
            carried[pair.first] = largest[min(position + _NUDGED_LAUNCHES_AHEAD, len(pairs) - 1)]
    return carried
