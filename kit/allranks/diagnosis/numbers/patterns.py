"""What is special about a difference: a factor, another order of rows, or a place in the array."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from allranks.diagnosis.numbers.gaps import Gaps, kind_of
from allranks.diagnosis.numbers.pairs import CallPair
from allranks.english import label
from allranks.trace import sketches
from allranks.trace.entries.numbers import SketchedArray

_ALL_OF_IT = 0.999  # of the squared difference
_EDGE_PARTS = 4  # an edge is at most one of so many parts of its shard
_LARGEST_FACTOR = 4096
_NEARLY_WHOLE = 0.05  # with a wide allowance, any large ratio would pass for a whole number
_LEFT_BY_FACTOR = 0.1  # of the gap, and of the second array
_REORDERING = 0.01  # the least gap that is put down to it. A small change of a field also keeps its sum and norm.
_TELLING_SUMS = 0.01  # of the norm. All arrays that were standardised have the same sums, of zero.


def factor(first: np.ndarray, second: np.ndarray, allowance: float, *, is_scalar: bool) -> str:
    """Words such as "exactly 2 times", if the second array is a multiple of the first. Any number is one of another."""
    a, b = first[sketches.SIGNED], second[sketches.SIGNED]
    if not a @ b:
        return ""
    ratio = float(a @ b / (a @ a))
    most_left = _LEFT_BY_FACTOR * min(sketches.distance(first, second), sketches.distance(0 * first, second))

    def fits(candidate: float) -> bool:
        left = sketches.distance(candidate * first, second)
        return bool(left <= min(max(1, abs(candidate)) * allowance, most_left))

    if (whole := _whole_number(ratio)) and fits(whole):
        return f"exactly {whole} times"
    if (whole := _whole_number(1 / ratio)) and fits(1 / whole):
        return f"exactly 1/{whole} times"
    if not is_scalar and fits(ratio):
        return f"{ratio:.6g} times"
    return ""


def _whole_number(ratio: float) -> int | None:
    if abs(ratio) > _LARGEST_FACTOR or round(ratio) in (0, 1) or abs(ratio - round(ratio)) > _NEARLY_WHOLE:
        return None
    return round(ratio)


def relative_gap(first: np.ndarray, second: np.ndarray, size: float) -> float:
    """A gap relative to the first array's norm. That of a multiple is known exactly, and not only estimated."""
    a, b = first[sketches.SIGNED], second[sketches.SIGNED]
    if not a.any():
        return 1.0
    ratio = float(a @ b / (a @ a))
    is_by_signed_sums = np.isclose(sketches.distance(first, second), size)
    if is_by_signed_sums and sketches.distance(ratio * first, second) <= _LEFT_BY_FACTOR * size:
        return abs(ratio - 1)
    return size / float(sketches.norm(first))


def of_array(first: np.ndarray, second: np.ndarray, allowance: float, shape: str) -> Iterator[str]:
    """Sentences on an array of the second run, from its sketch and that of the first."""
    is_scalar = kind_of(shape).size == 1 and not shape.startswith("c")
    if second[sketches.MARKED] != first[sketches.MARKED]:
        counts = f"{first[sketches.MARKED]:,.0f} elements in the first run, and {second[sketches.MARKED]:,.0f}"
        yield f"It has NaNs, infinities or huge numbers in {counts} in the second."
        return
    if is_scalar and shape.startswith(("key", "u32")):  # its sketch has only a remainder of it
        return
    if is_scalar:
        yield f"It is {first[sketches.TOTAL]:.7g} in the first run, and {second[sketches.TOTAL]:.7g} in the second."
    elif not second[: sketches.SUMS].any():
        yield "In the second run it is all zeros."
    if words := factor(first, second, allowance, is_scalar=is_scalar):
        yield f"In the second run it is {words} as large."


def of_order(gaps: Gaps, position: int, allowance: float) -> Iterator[str]:
    """A sentence on an array that seems to have been reordered."""
    has_sums = np.abs(gaps.first[position, sketches.UNORDERED]).max() > _TELLING_SUMS * gaps.norms[position]
    if has_sums and gaps.relative[position] > _REORDERING and gaps.is_reordered(position, allowance):
        yield "Its sums over the rows agree, as if it had the same rows in another order."


def of_step(pair: CallPair, position: int, allowance: float) -> Iterator[str]:
    """A sentence on a result that is an input plus a change, as weights are, if that change is a multiple."""
    inputs, results = pair.inputs, pair.results
    shape = results.matching.second[position].shape
    if kind_of(shape).size == 1:
        return
    for own, array in enumerate(inputs.matching.second):
        if array.shape != shape or not inputs.norms[own]:
            continue
        changes = results.first[position] - inputs.first[own], results.second[position] - inputs.second[own]
        if words := factor(*changes, 2 * allowance, is_scalar=False):
            yield f"In the second run the launch changes {array.name} by {words} as much."
            return


def of_place(pair: CallPair, position: int, *, is_input: bool) -> Iterator[str]:
    """A sentence on where along a sharded axis an array differs, if both runs have its profile."""
    matching = (pair.inputs if is_input else pair.results).matching
    dimensions = matching.kinds[position][0].dimensions
    first = pair.first.profile(matching.in_first[position], dimensions, is_input=is_input)
    second = pair.second.profile(matching.in_second[position], dimensions, is_input=is_input)
    if first is None or second is None or matching.are_unlike[position]:
        return
    for array in (matching.second[position], matching.first[position]):
        for axis, count in enumerate(array.shards[: len(dimensions)]):
            if count > 1 and (words := _place(np.square(first[axis] - second[axis]), array, axis)):
                yield words
                return


def _place(squares: np.ndarray, array: SketchedArray, axis: int) -> str:
    length, count = kind_of(array.shape).dimensions[axis], array.shards[axis]
    width, per_shard = sketches.bin_width(length), length // count
    starts = np.arange(len(squares)) * width
    differing = _holding_all(squares)
    if not len(differing) or per_shard < 2 * width - 1:
        return ""
    noun = "row" if axis == 0 else "position"
    where = "" if axis == 0 else f" along axis {axis}"
    from_edge = np.minimum(starts % per_shard, np.maximum(per_shard - starts % per_shard - width, 0))
    if from_edge[differing].max() < per_shard // _EDGE_PARTS:
        which = f": {label(starts[differing].tolist(), noun)}" if width == 1 else ""
        return f"Only the {noun}s at the edges of the {count} shards{where} differ{which}."
    shards = sorted(set((starts[differing] // per_shard).tolist()))
    if len(shards) == 1:
        bounds = f"{shards[0] * per_shard}:{(shards[0] + 1) * per_shard}"
        return f"Only one shard differs: number {shards[0]} of {count} (from 0), with {noun}s {bounds}{where}."
    if len(shards) == count - 1 and 0 not in shards:
        return f"The first of the {count} shards{where} agrees, and all others differ."
    return ""


def _holding_all(squares: Sequence[float] | np.ndarray) -> np.ndarray:
    """The fewest bins in which all of a difference lies, but for rounding."""
    largest_first = np.argsort(squares)[::-1]
    so_far = np.cumsum(np.asarray(squares)[largest_first])
    if not so_far[-1]:
        return largest_first[:0]
    return np.sort(largest_first[: np.searchsorted(so_far, _ALL_OF_IT * so_far[-1]) + 1])
