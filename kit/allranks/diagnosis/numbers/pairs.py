"""Pair the launches of two runs, by function and occurrence."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from allranks.diagnosis.numbers.gaps import Gaps, kind_of, matching
from allranks.diagnosis.numbers.runs import Key, Result, SketchedCall, by_key
from allranks.english import counted
from allranks.trace import sketches

ByKey = dict[Key, list[SketchedCall]]

_OWN_DATA = 0.01  # ranks whose inputs are this far apart work on different data
_ALIKE = 0.05  # the relative gap up to which an array shows that two functions are one
_ABOUT_AS_MANY = 0.1  # a loop may take a few more passes to converge


@dataclass(eq=False)
class CallPair:
    """One call in the first run, and the same in the second."""

    first: SketchedCall
    second: SketchedCall

    @functools.cached_property
    def inputs(self) -> Gaps:
        pairs = matching(self.first.leaves[0], self.second.leaves[0])
        return Gaps.between(pairs, self.first.inputs, self.second.inputs)

    @functools.cached_property
    def results(self) -> Gaps:
        pairs = matching(self.first.leaves[1], self.second.leaves[1])
        return Gaps.between(pairs, self.first.results, self.second.results)

    @property
    def title(self) -> str:
        return f"launch {self.second.number:,} of {self.second.name}"

    def result(self, position: int) -> Result:
        """The second run's, at this position in the matching."""
        return Result(self.second, int(self.results.matching.in_second[position]))

    def sources_of(self, position: int) -> tuple[Result | None, Result | None]:
        """In each run: the result that the input at this position in the matching is."""
        pairs = self.inputs.matching
        return self.first.sources[pairs.in_first[position]], self.second.sources[pairs.in_second[position]]


@dataclass
class Uneven:
    """The launches of a function that one run makes more often."""

    first: Sequence[SketchedCall]
    second: Sequence[SketchedCall]

    @property
    def few_further_calls(self) -> Sequence[SketchedCall]:
        """Those by which one loop is longer, if they are as few as when rounding decides in which pass it ends."""
        shorter, longer = sorted((self.first, self.second), key=len)
        if len(longer) - len(shorter) <= a_few_of(len(shorter)) < len(shorter):
            return longer[len(shorter) :]
        return ()

    def __str__(self) -> str:
        counts = f"{counted(len(self.first), 'time')} in the first run, and {len(self.second):,} in the second"
        return f"{self.second[0].name} is launched {counts}"


def a_few_of(launches: int) -> float:
    """By how many launches rounding may lengthen a loop."""
    return _ABOUT_AS_MANY * launches + 1


@dataclass
class Pairing:
    pairs: list[CallPair] = field(default_factory=list)  # in the second run's order
    uneven: list[Uneven] = field(default_factory=list)
    left_out: list[SketchedCall] = field(default_factory=list)  # the first launch of each such function of the user's
    is_related: bool = False  # the runs seem to be of one program


def pair_launches(first: Sequence[SketchedCall], second: Sequence[SketchedCall]) -> Pairing:
    """Leave out what need not be the same on other devices, such as a rank's work on its own data."""
    pairing = Pairing()
    in_first, in_second = by_key(first), by_key(second)
    for key, others in counterparts(in_first, in_second).items():
        calls = in_second[key]
        if others and others[0].key != key and not _computes_the_same(CallPair(others[0], calls[0])):
            others = []
        if others and not calls[0].function.is_of_jax and _has_like_shapes(CallPair(others[0], calls[0])):
            pairing.is_related = True
        if others and _are_comparable(others, calls):
            pairing.pairs += map(CallPair, others, calls)
            if len(others) != len(calls):
                pairing.uneven.append(Uneven(others, calls))
        elif not calls[0].function.is_of_jax:
            pairing.left_out.append(calls[0])
    if all(call.function.is_of_jax for call in (*first, *second)):  # any two programs share a few such operations
        pairing.is_related = 2 * len(in_first.keys() & in_second.keys()) > max(len(in_first), len(in_second))
    order = {call: position for position, call in enumerate(second)}
    pairing.pairs.sort(key=lambda pair: order[pair.second])
    return pairing


def counterparts(in_first: ByKey, in_second: ByKey) -> ByKey:
    """For each function of the second run, the launches in the first of what may be the same one.

    A function may have been renamed, if each run has just one of its own that gives such results.
    """
    only_first, only_second = _own_functions(in_first, in_second), _own_functions(in_second, in_first)
    found = {key: in_first.get(key, []) for key in in_second}
    for shapes, keys in only_second.items():
        if len(keys) == len(only_first[shapes]) == 1:
            found[keys[0]] = in_first[only_first[shapes][0]]
    return found


def _own_functions(in_one: ByKey, in_other: ByKey) -> defaultdict[tuple[str, ...], list[Key]]:
    """The user's functions that the other run lacks, by the shapes of their results. A version may add a metric."""
    by_shapes = defaultdict(list)
    for key, calls in in_one.items():
        if key not in in_other and not calls[0].function.is_of_jax:
            shapes = [shape for shape in calls[0].shapes[1] if kind_of(shape).size > 1]
            by_shapes[tuple(sorted(shapes))].append(key)
    return by_shapes


def _computes_the_same(pair: CallPair) -> bool:
    """Equal inputs say little if the results are only numbers, as those of a loss and of an accuracy are."""
    evidence = [pair.results]
    if any(kind.size > 1 for kind, _ in pair.results.matching.kinds):
        evidence.append(pair.inputs)
    return any(np.any((gaps.relative < _ALIKE) & (gaps.norms > 0)) for gaps in evidence)


def _has_like_shapes(pair: CallPair) -> bool:
    """Whether most arrays have their shapes in both runs, but for the number of their rows."""
    alike = 0
    for a, b in (*pair.inputs.matching.kinds, *pair.results.matching.kinds):
        alike += a.dimensions == b.dimensions or (len(a.dimensions) > 1 and a.dimensions[1:] == b.dimensions[1:])
    counts = [len(call.function.inputs) + len(call.function.results) for call in (pair.first, pair.second)]
    return 2 * alike > min(counts)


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
    if any(each.function.is_global for each in calls):
        return False
    if len(call.run.tables) + len(call.run.cell.idle) < call.run.cell.size:  # the missing ranks may have had other data
        return True
    if any(len(each.by_rank) > 1 and not each.is_alike_on_ranks for each in calls):
        return True
    for each in calls[:2]:
        rows, odd_rows, _ = each.inputs
        if np.any(sketches.distance(rows, odd_rows) > _OWN_DATA * sketches.norm(rows)):
            return True
    return False


def coarsest_step(call: SketchedCall) -> float:
    """Of the types that a launch takes and gives."""
    arrays = (*call.function.inputs, *call.function.results)
    return max((kind_of(array.shape).step for array in arrays), default=0)
