"""Go through the paired launches in order, up to the first whose results differ by more than is explained.

An input that differs is no fault by itself, since a count of devices or an order of rows may differ by right. It is one
once a result differs too.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from allranks.diagnosis.numbers.allowances import GROWTH, Allowances, drifts_of, typical
from allranks.diagnosis.numbers.outcome import Point
from allranks.diagnosis.numbers.pairs import CallPair, Pairing, coarsest_step
from allranks.diagnosis.numbers.runs import Key, Result, SketchedCall

_HOST_STEPS = 8  # times the least allowance, for what the host has computed
_MOST_HOST_DRIFT = 0.1
_LEAST_CREEP = 1e-5  # a smaller drift is not worth another run
_MENDED = 0.05  # of a gap, at most so much remains
_FEWEST_IN_LOOP = 3  # launches of a function. One that sums up a run has all the drift of the run.
_ABOUT_AS_MANY = 0.1


class OddInput(NamedTuple):
    """An input that differs by more than the drift so far explains."""

    pair: CallPair
    position: int  # in the matching of the pair's inputs
    allowance: float
    is_reordered: bool

    @property
    def is_unlike(self) -> bool:
        return bool(self.pair.inputs.matching.are_unlike[self.position])


@dataclass
class Excess:
    """A launch with results that differ by more than is explained."""

    pair: CallPair
    allowances: np.ndarray  # for each result
    beyond: np.ndarray  # the positions of those results, the clearest first
    odd_inputs: list[OddInput]  # of this launch, or of earlier ones that led to its inputs
    drifts: np.ndarray  # of its other inputs
    is_gradual: bool = False  # only the nudged run shows that it is too much
    again: CallPair | None = None  # the launch in the runs that were repeated for it, which have its profiles


@dataclass
class Survey:
    """The state of the comparison, after the launches so far."""

    allowances: Allowances
    drift: float = 0.0  # the largest relative gap that was typical of a launch's results
    largest: Point | None = None  # the launch whose results, taken together, have the largest gap that was explained
    excess: Excess | None = None
    creep: Point | None = None  # the first gap that is larger than the rounding of the launches adds up to
    stopped_at: CallPair | None = None  # its input comes from a loop that the runs left at different passes
    points: list[Point] = field(default_factory=list)
    harmless: dict[tuple[Key, int], OddInput] = field(default_factory=dict)  # by function and position

    _agreed: dict[SketchedCall, CallPair] = field(default_factory=dict)  # by the launch of the second run
    _tainted: dict[Result, list[OddInput]] = field(default_factory=dict)  # results that cannot be compared
    _steady: set[tuple[Key, int]] = field(default_factory=set)  # inputs that were equal though others had drifted

    def go_through(self, pairing: Pairing, second_calls: Sequence[SketchedCall]) -> None:
        pairs = {pair.second: pair for pair in pairing.pairs}
        overhang = _overhang(pairing)
        for call in second_calls:
            pair = pairs.get(call)
            if pair is None:
                if not call.function.is_of_jax:  # the host may pass its results on
                    self.drift = max(self.drift, coarsest_step(call))
                continue
            if self.excess or self.stopped_at:
                self._add_point(pair, self.allowances.at_once(pair))
            elif self.drift and overhang and overhang.intersection(_source_calls(pair)):
                self.stopped_at = pair
            else:
                self._judge(pair, pairing.pairs)

    def odd_inputs(self, pair: CallPair) -> tuple[list[OddInput], np.ndarray]:
        """Split a launch's inputs into those that differ, and the drifts of the others."""
        inputs = pair.inputs
        drifts, odd = drifts_of(inputs), []
        for position in np.flatnonzero(drifts).tolist():
            source = pair.second.sources[inputs.matching.in_second[position]]
            if source not in self._tainted and self._is_judged(pair, position):
                continue
            allowance = self._host_allowance(pair, position)
            if drifts[position] <= allowance:
                continue
            if source and self._tainted.get(source):
                odd += self._tainted[source]
            else:
                odd.append(OddInput(pair, position, allowance, inputs.is_reordered(position, allowance)))
            drifts[position] = 0
        return list(dict.fromkeys(odd)), drifts

    def _judge(self, pair: CallPair, pairs: Sequence[CallPair]) -> None:
        results = pair.results
        odd, drifts = self.odd_inputs(pair)
        by_launch = self.allowances.with_drift(pair, drifts)
        by_run = self.allowances.over_the_run(pair)
        allowed = by_launch if by_run is None else by_run

        beyond, excused = [], []
        for position in np.flatnonzero(results.sizes > allowed).tolist():
            if self._is_excused(pair, position, allowed[position], odd, pairs):
                self._tainted[Result(pair.second, results.matching.in_second[position])] = odd
                excused.append(position)
            else:
                beyond.append(position)
        self._add_point(pair, allowed, excused)
        if beyond:
            # Whole numbers, such as a count of passes, mostly follow from the floats.
            beyond.sort(key=lambda each: (not results.matching.steps[each], allowed[each] / results.sizes[each]))
            news = [each for each in odd if (each.pair.second.key, each.position) not in self.harmless]
            is_gradual = bool(np.all(results.sizes[beyond] <= by_launch[beyond]))
            self.excess = Excess(pair, allowed, np.array(beyond), news or odd, drifts, is_gradual)
            return
        self._agreed[pair.second] = pair
        self._note_agreement(pair, odd, excused)

    def _note_agreement(self, pair: CallPair, odd: Sequence[OddInput], excused: list[int]) -> None:
        results, inputs = pair.results, pair.inputs
        if len(excused) < len(results.sizes):
            for each in odd:
                self.harmless.setdefault((each.pair.second.key, each.position), each)
        if self.drift:
            for position in np.flatnonzero((drifts_of(inputs) == 0) & (inputs.norms > 0)).tolist():
                self._steady.add((pair.second.key, position))
        sizes = drifts_of(results)
        sizes[excused] = 0
        shares = results.shares(sizes)
        self.drift = max(self.drift, typical(shares))
        is_float = results.matching.steps > 0
        overall = float(np.linalg.norm(sizes[is_float]) / (np.linalg.norm(results.norms[is_float]) or 1))
        if overall and (self.largest is None or overall > self.largest.gap):
            self.largest = Point(pair.title, pair.second.frame, overall, 0)
        if self.creep or pair.second.number < _FEWEST_IN_LOOP or self.allowances.over_the_run(pair) is not None:
            return
        added_up = len(self._agreed) * self.allowances.at_once(pair)
        is_creeping = (sizes > added_up) & (shares > _LEAST_CREEP)
        if is_creeping.any():
            self.creep = Point(pair.title, pair.second.frame, float(shares[is_creeping].max()), 0)

    def _is_judged(self, pair: CallPair, position: int) -> bool:
        """Whether an input is the same result in both runs, of a launch that has been compared."""
        matching = pair.inputs.matching
        first = pair.first.sources[matching.in_first[position]]
        second = pair.second.sources[matching.in_second[position]]
        if first is None or second is None or second.call not in self._agreed:
            return False
        maker = self._agreed[second.call]
        return maker.first is first.call and maker.results.matching.partners.get(second.position) == first.position

    def _host_allowance(self, pair: CallPair, position: int) -> float:
        """The host may have computed an input from results that had drifted, unless it has shown that it does not."""
        inputs = pair.inputs
        share = inputs.matching.floors[position]
        if inputs.matching.steps[position]:
            share = min(_HOST_STEPS * share, max(share, 1e-3))
            if (pair.second.key, position) not in self._steady:
                share += min(GROWTH * self.drift, max(2 * self.drift, _MOST_HOST_DRIFT))
        return float(share * inputs.norms[position])

    def _is_excused(
        self, pair: CallPair, position: int, allowance: float, odd: Sequence[OddInput], pairs: Sequence[CallPair]
    ) -> bool:
        """Whether a result may differ by right. It is still followed to the launches that take it."""
        results = pair.results
        if results.matching.are_unlike[position]:
            return not _is_stack_of_copies(pair, position)
        if any(each.is_reordered for each in odd) and results.is_reordered(position, allowance):
            return True
        return self._is_mended(pair, position, pairs)

    def _is_mended(self, pair: CallPair, position: int, pairs: Sequence[CallPair]) -> bool:
        """Whether the next launch that takes a result makes it agree, as when it divides a sum by the devices."""
        matching = pair.results.matching
        result, shape = Result(pair.second, matching.in_second[position]), matching.second[position].shape
        start = len(self._agreed)  # its position among the pairs
        for later in pairs[start + 1 : start + 1 + 2 * len(matching.second)]:
            if result in later.second.sources:
                results = later.results
                is_kept = any(
                    each.shape == shape and norm for each, norm in zip(results.matching.second, results.norms)
                )
                allowed = self.allowances.at_once(later) + GROWTH * self.drift * results.norms
                is_nearer = results.relative.max(initial=0) < _MENDED * pair.results.relative[position]
                return is_kept and bool(is_nearer and np.all(results.sizes <= allowed))
        return False

    def _add_point(self, pair: CallPair, allowed: np.ndarray, excused: Sequence[int] = ()) -> None:
        results = pair.results
        sizes = results.sizes.copy()
        sizes[list(excused)] = 0
        if not len(sizes):
            return
        worst = int(np.argmax(sizes / np.maximum(allowed, np.finfo(np.float32).tiny)))
        gap, allowance = results.shares(sizes)[worst], results.shares(allowed)[worst]
        shape = results.matching.second[worst].shape
        self.points.append(Point(pair.title, pair.second.frame, float(gap), float(allowance), shape))


def _source_calls(pair: CallPair) -> set[SketchedCall]:
    return {source.call for call in (pair.first, pair.second) for source in call.sources if source}


def _overhang(pairing: Pairing) -> set[SketchedCall]:
    """The few launches by which one run's loop is longer, as when rounding decides in which pass it has converged."""
    calls = set()
    for first, second in pairing.uneven:
        shorter, longer = sorted((first, second), key=len)
        if len(longer) - len(shorter) <= _ABOUT_AS_MANY * len(shorter) + 1 < len(shorter):
            calls.update(longer[len(shorter) :])
    return calls


def _is_stack_of_copies(pair: CallPair, position: int) -> bool:
    """Whether an input of a result's shapes agrees, as the weights do that pmap takes with an axis for the devices."""
    inputs, kinds = pair.inputs, pair.results.matching.kinds[position]
    for own, norm, share in zip(inputs.matching.kinds, inputs.norms, inputs.relative):
        if own == kinds and kinds[0].dimensions[:1] == (1,) and (not norm or share < _MOST_HOST_DRIFT / 100):
            return True
    return False
