"""Blame an input, an operation or else the launch for an excess. Or find that rounding may be the cause after all."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from allranks.diagnosis.faults import Explanation
from allranks.diagnosis.numbers import inner_wording, partitioner, patterns, points, wording
from allranks.diagnosis.numbers.counterparts import Counterparts, Status
from allranks.diagnosis.numbers.inside import FEW_TIPPED, Blame, Interior
from allranks.diagnosis.numbers.launches import Excess, OddInput
from allranks.diagnosis.numbers.outcome import FirstDifference, Ruling
from allranks.diagnosis.numbers.pairs import CallPair
from allranks.diagnosis.numbers.runs import Run
from allranks.protocol.checks import Rerun
from allranks.trace.cell import Pair
from allranks.trace.entries.base import Frame, at_line

_UNREPEATED = 0.1  # of the gap between the runs: by more, a run differs from its own repetition
_SMALL_COUNT = 10  # a smaller whole number easily is a multiple of another by chance


class Investigation:
    """Uses the runs that `allranks diff SCRIPT` has made again, or else asks for them."""

    def __init__(self, excess: Excess, runs: Pair, names: wording.Names) -> None:
        self._runs, self._names = runs, names
        self._repeated = [Run(cell) for cell in runs.again or ()]
        self._excess = dataclasses.replace(excess, again=self._repetition(excess.pair))
        self._pair, self._position = excess.pair, int(excess.beyond[0])

    def ruling(self) -> Ruling:
        ruling = self._on_evidence()
        if self._runs.is_of_script and self._excess.again is None and not self._excess.is_of_shape:
            return dataclasses.replace(ruling, reruns=self._reruns())
        return ruling

    def _on_evidence(self) -> Ruling:
        excess = self._excess
        if self._is_random():
            if unrepeated := [odd for odd in excess.odd_inputs if self._is_unrepeated(odd)]:
                return self._in_input(unrepeated, is_random=True)
            return self._in_launch(is_random=True)

        interior, obstacle = self._interior()
        blame = interior.blame() if interior else None
        if excess.odd_inputs and (blame is None or not blame.origin.node.operation):
            return self._in_input(excess.odd_inputs)
        if interior is None or blame is None or excess.is_gradual:
            if self._may_be_tipped():
                return self._undecided("only whole numbers differ, as they would if rounding had tipped a comparison")
            return self._in_launch(why_not_inside=obstacle)
        if interior.is_tipped(blame.seen):
            node = blame.seen.node
            return self._undecided(f"rounding has tipped a few close cases of {node.operation}{at_line(node.frame)}")
        if self._is_explained(interior):
            return self._undecided("that launch is sensitive enough for rounding to be the cause")
        return self._in_operation(interior, blame)

    # Rulings

    def _in_input(self, odd_inputs: Sequence[OddInput], *, is_random: bool = False) -> Ruling:
        # The likeliest cause is another shape, then other numbers, then another order.
        odd, *others = sorted(odd_inputs, key=lambda each: (each.is_reordered, not each.is_unlike))
        words = wording.explain_input(odd, others, self._names, is_random=is_random)
        return Ruling(self._difference(words, wording.place_of_input(odd)))

    def _in_launch(self, *, why_not_inside: str = "", is_random: bool = False) -> Ruling:
        words = wording.explain_result(self._excess, self._names, why_not_inside=why_not_inside, is_random=is_random)
        return Ruling(self._difference(words, self._pair.second.frame))

    def _in_operation(self, interior: Interior, blame: Blame) -> Ruling:
        words = inner_wording.explain_operation(self._excess, interior, blame, self._names)
        miscomputed = None
        if partitioner.is_miscomputed(interior, blame):
            miscomputed = partitioner.miscomputed_of(blame.origin, self._pair.second.function)
            words = dataclasses.replace(words, advice=partitioner.advice(miscomputed, self._runs.demonstration))
        difference = self._difference(words, inner_wording.place_of_blame(blame, self._pair))
        operations = points.of_operations(interior, blame)
        return Ruling(dataclasses.replace(difference, operations=operations, miscomputed=miscomputed))

    def _difference(self, words: Explanation, site: Frame | None) -> FirstDifference:
        excess = self._excess
        return FirstDifference(words, site, self._pair.title, points.of_inputs(excess), points.of_results(excess))

    def _undecided(self, reason: str) -> Ruling:
        title = self._pair.title
        return Ruling(
            loose_end=f"from {title} on the runs are apart, and the evidence does not decide why",
            notes=[f"Until {title} the runs agree. There {reason}."],
            needs_nudged_run=True,
        )

    # Further runs

    def _reruns(self) -> tuple[Rerun, Rerun]:
        """Both runs again, up to the launch. That shows whether they repeat themselves, and it may look inside."""
        excess, pair = self._excess, self._pair
        first, second = pair.first.numbers_on_ranks, pair.second.numbers_on_ranks
        if excess.is_gradual or any(odd.is_other_data for odd in excess.odd_inputs):
            return Rerun(last_calls=first), Rerun(last_calls=second)
        drifts = np.zeros(len(pair.first.function.inputs))
        drifts[pair.inputs.matching.in_first] = pair.inputs.shares(excess.drifts)
        matching = pair.results.matching
        return (
            Rerun(last_calls=first, result=int(matching.in_first[self._position]), drifts=tuple(drifts.tolist())),
            Rerun(last_calls=second, result=int(matching.in_second[self._position])),
        )

    def _repetition(self, pair: CallPair) -> CallPair | None:
        """The same launch in the runs that were made again, if those got to it."""
        calls = []
        for run, call in zip(self._repeated, (pair.first, pair.second)):
            same = next((each for each in run.calls if each.numbers_on_ranks == call.numbers_on_ranks), None)
            if same is None or (same.key, same.shapes) != (call.key, call.shapes):
                return None
            calls.append(same)
        return CallPair(*calls) if calls else None

    def _is_random(self) -> bool:
        """Whether the first run differs from its own repetition, in a result in which the two runs differ."""
        again, results, position = self._excess.again, self._pair.results, self._position
        if again is None:
            return False
        gap = CallPair(self._pair.first, again.first).results.sizes[results.matching.in_first[position]]
        return bool(gap > max(_UNREPEATED * results.sizes[position], self._excess.allowances[position]))

    def _is_unrepeated(self, odd: OddInput) -> bool:
        again = self._repetition(odd.pair)
        if again is None:
            return False
        position = odd.pair.inputs.matching.in_first[odd.position]
        return bool(CallPair(odd.pair.first, again.first).inputs.sizes[position] > odd.allowance)

    def _interior(self) -> tuple[Interior | None, str]:
        """The launch's operations, or else why they cannot be compared."""
        again = self._excess.again
        if again is None:
            return None, ""
        first, second = again.first.run.inside, again.second.run.inside
        if first is None or second is None:
            return None, ""
        if first.obstacle or second.obstacle:
            return None, first.obstacle or second.obstacle
        is_reordered = any(odd.is_reordered for odd in self._excess.odd_inputs)
        interior = Interior(Counterparts(first, second, has_reordered_input=is_reordered))
        if interior.result.status is Status.AGREES and not self._is_explained(interior):
            return None, "the difference goes away when they are sketched, as it may if the compiler is at fault"
        return interior, ""

    # Rounding after all

    def _is_explained(self, interior: Interior) -> bool:
        """Whether the rounding of this very launch, with the drift of its very inputs, accounts for the gap."""
        if interior.result.status is Status.UNKNOWN:
            return False
        return bool(self._pair.results.sizes[self._position] <= interior.result.allowance)

    def _may_be_tipped(self) -> bool:
        """Whether only whole numbers differ, in a way in which a close comparison or argmax could make them."""
        pair, beyond = self._pair, self._excess.beyond
        if pair.results.matching.is_float[beyond].any() or any(map(self._is_multiple, beyond)):
            return False
        if self._excess.drifts.any():
            return True
        return _may_round_otherwise(pair) and bool(np.all(pair.results.relative[beyond] < FEW_TIPPED))

    def _is_multiple(self, position: int) -> bool:
        results = self._pair.results
        if results.matching.are_unlike[position] or results.norms[position] < _SMALL_COUNT:
            return False
        floor = results.matching.floors[position] * results.norms[position]
        return bool(patterns.factor(results.first[position], results.second[position], floor, is_scalar=True))


def _may_round_otherwise(pair: CallPair) -> bool:
    """Whether a launch with equal inputs may have met a close case that no measurement of its rounding has seen."""
    if pair.second.number == 1 or pair.first.rounding or pair.second.rounding:
        return False
    results = pair.results
    if results.matching.is_float.any():
        return bool(results.drifts[results.matching.is_float].any())
    return bool(pair.inputs.matching.is_float.any())
