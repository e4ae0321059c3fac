"""How far the arrays of two runs are apart, as their sketches tell."""

from __future__ import annotations

import functools
import math
import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from allranks.arrays.rounding import precision_of
from allranks.diagnosis.numbers.runs import Arrays, Leaves
from allranks.trace import sketches
from allranks.trace.entries.numbers import SketchedArray

_SINGLE, _DOUBLE = 2.0**-23, 2.0**-52
_REORDERED = 0.02  # of a gap, at most so much remains if the order of rows is ignored
_BYTE_FLOAT = 2.0**-2  # the step of the coarsest type with eight bits
_LONGEST_SUM = 4096  # elements. A sketch adds up a longer axis in two rounds.
_SQUARES_BLUR = 8  # times that of the sums, since squares are added up less exactly
SAME_ARRAY = 1e-3  # the relative gap below which two arrays are taken for one, whatever their names


class Kind(NamedTuple):
    """What a shape such as f32[8,4] says about rounding. All figures are relative to the array's norm."""

    dimensions: tuple[int, ...]
    step: float  # of its type; 0 for whole numbers
    blur: float  # the error of the sketch itself

    @property
    def size(self) -> int:
        return math.prod(self.dimensions)

    @property
    def floor(self) -> float:
        """The least allowance: the array's last bits, and those of its sketch."""
        return 2 * self.step + self.blur


@functools.cache
def kind_of(shape: str) -> Kind:
    dtype, _, lengths = shape.partition("[")
    dimensions = tuple(map(int, re.findall("[0-9]{1,19}", lengths)))
    if math.prod(max(length, 1) for length in dimensions) >= 2**63:  # only in a damaged trace
        dimensions = ()
    step = 0.0
    if precision := precision_of(shape):
        step = precision.epsilon
    elif dtype.startswith("float"):
        step = _BYTE_FLOAT
    blur = 0.0
    if math.prod(dimensions) > 1:
        blur = (_DOUBLE if step == _DOUBLE else _SINGLE) * (2 + math.sqrt(min(max(dimensions), _LONGEST_SUM)) / 2)
    return Kind(dimensions, step, blur)


class Matching:
    """Which inputs, or which results, of two functions stand for each other. Attributes have an entry for each pair."""

    def __init__(self, first: Leaves, second: Leaves) -> None:
        self.partners = _same_arrays(first, second)  # by the position in the second, that in the first
        self.in_first = np.array(list(self.partners.values()), int)
        self.in_second = np.array(list(self.partners), int)
        self.first = [first.arrays[own] for own in self.partners.values()]
        self.second = [second.arrays[own] for own in self.partners]
        kinds = [(kind_of(a.shape), kind_of(b.shape)) for a, b in zip(self.first, self.second)]
        self.steps = np.array([max(a.step, b.step) for a, b in kinds])
        self.is_float = self.steps > 0
        self.elements = np.array([kind.size for kind, _ in kinds], float)  # in the first run
        self.parts = np.array([2 if array.shape.startswith("c") else 1 for array in self.first])  # of an element
        self.blurs = np.array([max(a.blur, b.blur) for a, b in kinds])
        self.floors = np.array([max(a.floor, b.floor) for a, b in kinds])
        self.are_unlike = np.array([a.dimensions != b.dimensions for a, b in kinds], bool)
        self.kinds = kinds


matching = functools.lru_cache(maxsize=1024)(Matching)


def _same_arrays(first: Leaves, second: Leaves) -> dict[int, int]:
    """Another version may add, drop, rename or reorder arguments. So pair by the best evidence that is left."""
    if [array.name for array in first.arrays] == [array.name for array in second.arrays]:
        return {position: position for position in range(len(first.arrays))}
    partners: dict[int, int] = {}
    taken = set()
    for own, other in _with_equal_numbers(first, second):
        if own not in partners and other not in taken:
            partners[own] = other
            taken.add(other)
    features: list[Callable[[SketchedArray], Hashable]] = [
        lambda array: (array.name, array.shape),
        lambda array: array.shape,
        lambda array: array.name,
    ]
    if len(first.arrays) == len(second.arrays):
        features.append(lambda array: None)
    for feature in features:
        free: dict[Hashable, deque[int]] = defaultdict(deque)
        for other in sorted(set(range(len(first.arrays))) - set(partners.values())):
            free[feature(first.arrays[other])].append(other)
        for own, array in enumerate(second.arrays):
            if own not in partners and free[feature(array)]:
                partners[own] = free[feature(array)].popleft()
    return dict(sorted(partners.items()))


def _with_equal_numbers(first: Leaves, second: Leaves) -> Iterator[tuple[int, int]]:
    """Positions in the second and the first, of arrays that agree at the first launch. The surest come first."""
    a, b = (np.frombuffer(leaves.first_rows).reshape(-1, sketches.LENGTH) for leaves in (first, second))
    by_dimensions = defaultdict(list)
    for other, array in enumerate(first.arrays):
        by_dimensions[kind_of(array.shape).dimensions].append(other)
    found = []
    for own, array in enumerate(second.arrays):
        kind, norm = kind_of(array.shape), sketches.norm(b[own])
        others = np.array(by_dimensions[kind.dimensions], int)
        distances = sketches.distance(a[others], b[own])
        is_near = distances < max(SAME_ARRAY, 2 * kind.floor) * norm
        for other, distance in zip(others[is_near].tolist(), distances[is_near].tolist()):
            found.append((first.arrays[other].name != array.name, distance / norm, own, other))
    for *_, own, other in sorted(found):
        yield own, other


@dataclass
class Gaps:
    """Between the inputs, or the results, of two calls. Attributes have an entry for each pair of the `matching`."""

    matching: Matching
    first: np.ndarray  # the sketches
    second: np.ndarray
    norms: np.ndarray
    sizes: np.ndarray  # the norms of the differences; 0 where an array is not whole
    are_known: np.ndarray

    @staticmethod
    def between(pairs: Matching, first: Arrays, second: Arrays) -> Gaps:
        """Where ranks hold unequal copies, those that depart count if they are farther apart than the usual ones."""
        a, b = first.rows[pairs.in_first], second.rows[pairs.in_second]
        odd_a, odd_b = first.odd_rows[pairs.in_first], second.odd_rows[pairs.in_second]
        is_farther = sketches.distance(odd_a, odd_b) > sketches.distance(a, b)
        a[is_farther], b[is_farther] = odd_a[is_farther], odd_b[is_farther]
        norms = np.maximum(sketches.norm(a), sketches.norm(b))
        sizes = sketches.distance(a, b)
        for pair in np.flatnonzero(pairs.are_unlike):
            sizes[pair] = norms[pair] * unordered_gap(a[pair], b[pair], *pairs.kinds[pair])
        has_other_marks = (a[:, sketches.MARKED] != b[:, sketches.MARKED]) & ~pairs.are_unlike
        norms[has_other_marks & (norms == 0)] = 1
        sizes[has_other_marks] = np.maximum(sizes, norms)[has_other_marks]
        are_known = first.are_whole[pairs.in_first] & second.are_whole[pairs.in_second]
        return Gaps(pairs, a, b, norms, np.where(are_known, sizes, 0), are_known)

    @functools.cached_property
    def relative(self) -> np.ndarray:
        return self.shares(self.sizes)

    @functools.cached_property
    def drifts(self) -> np.ndarray:
        """The sizes, or 0 where the sketches' own error explains them."""
        return np.where(self.relative > self.matching.blurs, self.sizes, 0)

    @property
    def are_marked_in_one(self) -> np.ndarray:
        return np.asarray(is_marked_in_one(self.first, self.second) & ~self.matching.are_unlike)

    @property
    def are_all_marked(self) -> np.ndarray:
        """Whether the sketches of both runs have left out every element."""
        marked = np.minimum(self.first[:, sketches.MARKED], self.second[:, sketches.MARKED])
        return np.asarray((marked > 0) & (marked >= self.matching.elements * self.matching.parts))

    def shares(self, sizes: np.ndarray) -> np.ndarray:
        """These sizes relative to the norms."""
        return np.asarray(sizes / np.where(self.norms > 0, self.norms, 1))

    def is_reordered(self, pair: int, allowance: float) -> bool:
        """Whether both have the same rows, to within this norm."""
        kinds = self.matching.kinds[pair]
        if self.matching.are_unlike[pair] or kinds[0].size < 2:
            return False
        unordered = unordered_gap(self.first[pair], self.second[pair], *kinds) * self.norms[pair]
        return bool(unordered <= min(allowance, _REORDERED * self.sizes[pair]))


def is_marked_in_one(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Whether one of two arrays has NaNs, infinities or huge numbers, and the other none."""
    return np.asarray((a[..., sketches.MARKED] > 0) != (b[..., sketches.MARKED] > 0))


def unordered_gap(a: np.ndarray, b: np.ndarray, first: Kind, second: Kind) -> float:
    """The relative gap as far as it shows in sums that ignore where the rows lie, or how many there are.

    So an array agrees with itself reshaped or padded with zeros, and with the stack of its copies or partial sums.
    """
    columns: slice | list[int] = [sketches.TOTAL]
    if first.dimensions[1:] == second.dimensions[1:]:
        columns = sketches.UNORDERED
    norm_a, norm_b = float(sketches.norm(a)), float(sketches.norm(b))
    gaps = []
    for copies in {1, second.size / max(first.size, 1) or 1}:
        scale = max(np.abs(a[columns]).max(), norm_a, np.abs(b[columns]).max() / copies, norm_b / copies) or 1
        gaps.append(float(np.abs(a[columns] - b[columns] / copies).max() / scale))
    if first.size != second.size:
        return min(gaps)
    by_norms = abs(norm_a - norm_b) / (max(norm_a, norm_b) or 1) - _SQUARES_BLUR * first.blur
    return max(min(gaps), by_norms)
