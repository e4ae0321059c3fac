"""Go through the paired launches in order, up to the first whose results differ by more than is explained.

An input that differs is no fault by itself, since a count of devices or an order of rows may differ by right. It is one
once a result differs too.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from allranks.diagnosis.numbers.allowances import GROWTH, Allowances, typical
from allranks.diagnosis.numbers.drift import Drift
from allranks.diagnosis.numbers.gaps import SAME_ARRAY
from allranks.diagnosis.numbers.outcome import Point
from allranks.diagnosis.numbers.pairs import CallPair, Pairing, coarsest_step
from allranks.diagnosis.numbers.runs import Key, Result, SketchedCall
from allranks.trace.entries.numbers import SketchedArray

# What the host computes may be off by some steps of its type, and by a multiple of the drift that went into it.
_HOST_STEPS, _MOST_HOST_ROUNDING = 8, 1e-3
_LEAST_HOST_GROWTH, _MOST_HOST_DRIFT = 2, 0.1
_MENDED = 0.05  # of a gap, at most so much remains
_LAUNCHES_TO_MEND = 2  # for each result, since code outside jit takes them one by one


class OddInput(NamedTuple):
    """An input that differs by more than the drift so far explains."""

    pair: CallPair
    position: int  # in the matching of the pair's inputs
    allowance: float
    is_reordered: bool

    @property
    def first(self) -> SketchedArray:
        return self.pair.inputs.matching.first[self.position]

    @property
    def second(self) -> SketchedArray:
        return self.pair.inputs.matching.second[self.position]

    @property
    def key(self) -> tuple[Key, int]:
        """The same at each launch of its function."""
        return self.pair.second.key, self.position

    @property
    def is_unlike(self) -> bool:
        return bool(self.pair.inputs.matching.are_unlike[self.position])

    @property
    def is_other_data(self) -> bool:
        """Whether it is an array with plainly other numbers, so that no operation needs to be at fault."""
        if self.is_unlike:
            return self.grows_with_devices
        return bool(self.pair.inputs.matching.elements[self.position] > 1) and not self.is_reordered

    @property
    def grows_with_devices(self) -> bool:
        return _grows_with_devices(self.pair, self.position)


@dataclass(frozen=True)
class Excess:
    """A launch with results that differ by more than is explained."""

    pair: CallPair
    allowances: np.ndarray  # for each result
    beyond: np.ndarray  # the positions of those results, the clearest first
    odd_inputs: list[OddInput]  # of this launch, or of earlier ones that led to its inputs
    drifts: np.ndarray  # of its other inputs
    is_gradual: bool = False  # only the nudged run shows that it is too much
    is_of_shape: bool = False  # the result has another shape, and so it may differ by right
    again: CallPair | None = None  # the launch in the runs that were repeated for it, which have its profiles


class Survey:
    """The state of the comparison, after the launches so far. `drift` is that of the state with which they begin."""

    def __init__(self, pairing: Pairing, allowances: Allowances, drift: float) -> None:
        self.pairing, self.allowances = pairing, allowances
        self.excess: Excess | None = None
        self.stopped_at: CallPair | None = None  # its input comes from a loop that the runs left at different passes
        self.unsettled: dict[Result, Excess] = {}  # results of another shape, which no launch has taken so far
        self.harmless: dict[tuple[Key, int], OddInput] = {}  # by their keys
        self.drift = Drift()
        self.points: list[Point] = []

        self._usual_drift = drift  # the largest relative gap that was typical of a launch's results
        self._agreed: dict[SketchedCall, CallPair] = {}  # by the launch of the second run
        self._excused: dict[Result, list[OddInput]] = {}  # results that may differ, with the inputs that led to them
        self._steady: set[tuple[Key, int]] = set()  # inputs that were equal though others had drifted

    def go_through(self, second_calls: Sequence[SketchedCall]) -> None:
        pairs = {pair.second: pair for pair in self.pairing.pairs}
        overhang = {call for uneven in self.pairing.uneven for call in uneven.few_further_calls}
        for call in second_calls:
            pair = pairs.get(call)
            if pair is None:
                if not call.function.is_of_jax:  # the host may pass its results on
                    self._usual_drift = max(self._usual_drift, coarsest_step(call))
            elif self.excess or self.stopped_at:
                self._add_point(pair, self.allowances.at_once(pair))
            elif self._usual_drift and overhang and overhang & _source_calls(pair):
                self.stopped_at = pair
            else:
                self._judge(pair)

    def growth(self) -> Excess | None:
        """A result that nothing could be compared with, since the data for it grows with the devices."""
        for excess in self.unsettled.values():
            if any(odd.grows_with_devices for odd in excess.odd_inputs):
                return excess
        return None

    def _judge(self, pair: CallPair) -> None:
        results = pair.results
        odd, drifts = self._odd_inputs(pair)
        by_launch = self.allowances.with_drift(pair, drifts)
        allowed = self.allowances.over_the_run(pair, by_launch)

        beyond, excused = [], []
        for position in np.flatnonzero(results.sizes > allowed).tolist():
            if self._is_excused(pair, position, allowed[position], odd):
                excused.append(position)
            else:
                beyond.append(position)
        self._add_point(pair, allowed, excused)
        if beyond:
            # Whole numbers, such as a count of passes, mostly follow from the floats.
            beyond.sort(key=lambda each: (not results.matching.is_float[each], allowed[each] / results.sizes[each]))
            new = [each for each in odd if each.key not in self.harmless]
            is_gradual = bool(np.all(results.sizes[beyond] <= by_launch[beyond]))
            self.excess = Excess(pair, allowed, np.array(beyond), new or odd, drifts, is_gradual)
            return

        self._agreed[pair.second] = pair
        unlike = [position for position in excused if results.matching.are_unlike[position]]
        if len(unlike) < len(results.sizes):
            for each in odd:
                self.harmless.setdefault(each.key, each)
        for position in excused:
            self._excused[pair.result(position)] = odd
        takes_unsettled = self._settle_inputs(pair)
        if takes_unsettled or not pair.second.function.is_of_jax:  # JAX's own also make a key or a row for each device
            for position in unlike:
                excess = Excess(pair, allowed, np.array([position]), odd, drifts, is_of_shape=True)
                self.unsettled[pair.result(position)] = excess
        self._add_drift(pair, allowed, excused)

    def _settle_inputs(self, pair: CallPair) -> bool:
        """The launch's results now speak for the inputs that it takes. Return whether any of those was unsettled."""
        if not self.unsettled:
            return False
        taken = self.unsettled.keys() & pair.second.sources
        for result in taken:
            del self.unsettled[result]
        return bool(taken)

    def _add_drift(self, pair: CallPair, allowed: np.ndarray, excused: list[int]) -> None:
        if self._usual_drift:
            is_equal = (pair.inputs.drifts == 0) & (pair.inputs.norms > 0)
            self._steady.update((pair.second.key, position) for position in np.flatnonzero(is_equal).tolist())
        sizes = pair.results.drifts.copy()
        sizes[excused] = 0
        self._usual_drift = max(self._usual_drift, typical(pair.results.shares(sizes)))
        self.drift.add(pair, sizes, allowed)
        if sizes.any() and not self.allowances.has_nudged_run(pair):
            self.drift.look_for_creep(pair, sizes, len(self._agreed) * self.allowances.at_once(pair))

    def _add_point(self, pair: CallPair, allowed: np.ndarray, excused: Sequence[int] = ()) -> None:
        """For the result that comes nearest to its allowance."""
        results = pair.results
        sizes = results.sizes.copy()
        sizes[list(excused)] = 0
        if not len(sizes):
            return
        worst = int(np.argmax(sizes / np.maximum(allowed, np.finfo(np.float32).tiny)))
        gap, allowance = results.shares(sizes)[worst], results.shares(allowed)[worst]
        shape = results.matching.second[worst].shape
        self.points.append(Point(pair.title, pair.second.frame, float(gap), float(allowance), shape))

    # Inputs

    def _odd_inputs(self, pair: CallPair) -> tuple[list[OddInput], np.ndarray]:
        """Split a launch's inputs into those that differ, and the drifts of the others."""
        inputs = pair.inputs
        drifts, odd = inputs.drifts.copy(), []
        for position in np.flatnonzero(drifts).tolist():
            first, second = pair.sources_of(position)
            if self._have_agreed(first, second):
                continue
            allowance = self._host_allowance(pair, position)
            if drifts[position] <= allowance and not _grows_with_devices(pair, position):
                continue
            if second and self._excused.get(second):
                odd += self._excused[second]
            else:
                odd.append(OddInput(pair, position, allowance, inputs.is_reordered(position, allowance)))
            drifts[position] = 0
        return list(dict.fromkeys(odd)), drifts

    def _have_agreed(self, first: Result | None, second: Result | None) -> bool:
        """Whether these are the same result in both runs, and have passed as such."""
        if first is None or second is None or second in self._excused or second.call not in self._agreed:
            return False
        maker = self._agreed[second.call]
        return maker.first is first.call and maker.results.matching.partners.get(second.position) == first.position

    def _host_allowance(self, pair: CallPair, position: int) -> float:
        """The host may have computed an input from results that had drifted, unless it has shown that it does not."""
        inputs, drift = pair.inputs, self._usual_drift
        floor, norm = inputs.matching.floors[position], inputs.norms[position]
        if not inputs.matching.is_float[position]:
            return float(floor * norm)
        share = np.clip(_MOST_HOST_ROUNDING, floor, _HOST_STEPS * floor)
        if (pair.second.key, position) not in self._steady:
            share += np.clip(_MOST_HOST_DRIFT, _LEAST_HOST_GROWTH * drift, GROWTH * drift)
        return float(share * norm)

    # Results that may differ

    def _is_excused(self, pair: CallPair, position: int, allowance: float, odd: Sequence[OddInput]) -> bool:
        """Whether a result may differ by right. It is still followed to the launches that take it."""
        results = pair.results
        if results.matching.are_unlike[position]:
            return not _is_stack_of_copies(pair, position)
        if any(each.is_reordered for each in odd) and results.is_reordered(position, allowance):
            return True
        return self._is_mended(pair, position)

    def _is_mended(self, pair: CallPair, position: int) -> bool:
        """Whether the next launch that takes a result makes it agree, as when it divides a sum by the devices."""
        start = len(self._agreed) + 1  # all pairs before this one have agreed
        following = self.pairing.pairs[start : start + _LAUNCHES_TO_MEND * len(pair.results.sizes)]
        result = pair.result(position)
        taker = next((later for later in following if result in later.second.sources), None)
        if taker is None:
            return False
        made, shape = taker.results, pair.results.matching.second[position].shape
        if not any(array.shape == shape and norm for array, norm in zip(made.matching.second, made.norms)):
            return False  # it may only have been dropped
        allowed = self.allowances.at_once(taker) + GROWTH * self._usual_drift * made.norms
        is_nearer = made.relative.max() < _MENDED * pair.results.relative[position]
        return bool(is_nearer and np.all(made.sizes <= allowed))


def _source_calls(pair: CallPair) -> set[SketchedCall]:
    return {source.call for source in (*pair.first.sources, *pair.second.sources) if source}


def _grows_with_devices(pair: CallPair, position: int) -> bool:
    """Whether an input is data with equally many rows for each device. One row each may just describe the device."""
    first, second = (kind.dimensions for kind in pair.inputs.matching.kinds[position])
    if first == second or not (first and second) or first[1:] != second[1:]:
        return False
    _, source = pair.sources_of(position)
    if source and not source.call.function.is_of_jax:  # as each device's candidates, which this launch merges
        return False
    first_devices, second_devices = pair.first.run.devices, pair.second.run.devices
    return first[0] > first_devices and first[0] * second_devices == second[0] * first_devices


def _is_stack_of_copies(pair: CallPair, position: int) -> bool:
    """Whether an input of a result's shapes agrees, as the weights do that pmap takes with an axis for the devices."""
    inputs, kinds = pair.inputs, pair.results.matching.kinds[position]
    if kinds[0].dimensions[:1] != (1,):
        return False
    return any(own == kinds and share < SAME_ARRAY for own, share in zip(inputs.matching.kinds, inputs.relative))
