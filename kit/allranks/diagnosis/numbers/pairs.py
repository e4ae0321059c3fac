"""Pair the launches of two runs, by function and occurrence."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from allranks.diagnosis.numbers.gaps import Gaps, kind_of, matching
from allranks.diagnosis.numbers.runs import Key, SketchedCall, by_key
from allranks.trace import sketches

_OWN_DATA = 0.01  # ranks whose inputs are this far apart work on different data


@dataclass(eq=False)
class CallPair:
    """One call in the first run, and the same in the second."""

    first: SketchedCall
    second: SketchedCall

    @functools.cached_property
    def inputs(self) -> Gaps:
        pairs = matching(self.first.function.inputs, self.second.function.inputs)
        return Gaps.between(pairs, self.first.inputs, self.second.inputs)

    @functools.cached_property
    def results(self) -> Gaps:
        pairs = matching(self.first.function.results, self.second.function.results)
        return Gaps.between(pairs, self.first.results, self.second.results)

    @property
    def title(self) -> str:
        return f"launch {self.second.number:,} of {self.second.function.name}"


@dataclass
class Pairing:
    pairs: list[CallPair] = field(default_factory=list)  # in the second run's order
    uneven: list[tuple[list[SketchedCall], list[SketchedCall]]] = field(default_factory=list)  # of one function each
    left_out: list[SketchedCall] = field(default_factory=list)  # the first launch of each such function of the user's


def pair_launches(first: Sequence[SketchedCall], second: Sequence[SketchedCall]) -> Pairing:
    """Leave out what need not be the same on other devices, such as a rank's work on its own data."""
    pairing = Pairing()
    in_first, in_second = by_key(first), by_key(second)
    for key, calls in in_second.items():
        others = in_first.get(key) or _renamed(calls[0], in_first, in_second)
        if others and _are_comparable(others, calls):
            pairing.pairs += map(CallPair, others, calls)
            if len(others) != len(calls):
                pairing.uneven.append((others, calls))
        elif not calls[0].function.is_of_jax:
            pairing.left_out.append(calls[0])
    order = {call: position for position, call in enumerate(second)}
    pairing.pairs.sort(key=lambda pair: order[pair.second])
    return pairing


def _renamed(
    call: SketchedCall, in_first: dict[Key, list[SketchedCall]], in_second: dict[Key, list[SketchedCall]]
) -> list[SketchedCall]:
    """The launches of the only function that just the first run has, and that takes and gives the same shapes."""
    if call.function.is_of_jax:
        return []
    alike = []
    for key, others in in_first.items():
        if key not in in_second and not others[0].function.is_of_jax and others[0].shapes == call.shapes:
            alike.append(others)
    if len(alike) != 1:
        return []
    return alike[0]


def _are_comparable(first: Sequence[SketchedCall], second: Sequence[SketchedCall]) -> bool:
    if _is_own_work(first) or _is_own_work(second):
        return False
    spans_devices = any(call.function.devices > 1 for call in (*first, *second))
    runs = first[0].run, second[0].run
    are_laid_out_alike = len({(run.devices, run.cell.size) for run in runs}) == 1
    if first[0].function.is_of_jax:  # on one device of many, that is mostly the handling of shards and indices
        return len(first) == len(second) and (spans_devices or are_laid_out_alike)
    return spans_devices or are_laid_out_alike or len(first) == len(second)


def _is_own_work(calls: Sequence[SketchedCall]) -> bool:
    """Whether ranks make these launches apart from each other, and not all on the same data."""
    call = calls[0]
    if call.function.is_global or len(call.run.tables) == 1:
        return False
    if any(len(each.by_rank) > 1 and not each.is_alike_on_ranks for each in calls):
        return True
    if len(call.by_rank) == 1:  # as when one rank evaluates the model
        return False
    for each in calls[:2]:
        rows, odd_rows, _ = each.inputs
        if np.any(sketches.distance(rows, odd_rows) > _OWN_DATA * sketches.norm(rows)):
            return True
    return False


def coarsest_step(call: SketchedCall) -> float:
    """Of the types that a launch takes and gives."""
    arrays = (*call.function.inputs, *call.function.results)
    return max((kind_of(array.shape).step for array in arrays), default=0)
