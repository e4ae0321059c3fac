"""Sum up an array of floats in a `Sketch`, which tells whether another version of it differs only by rounding.

A sketch has sums with random weights, and the gap between two arrays' sums is about the norm of their difference. That
alone would take one ruined row of a large matrix for a little rounding everywhere. So ever larger random samples are
hashed too: the more of those agree, the fewer elements differ, and the smaller is the gap that their rounding explains.

Nothing here uses BLAS, whose results depend on the processor, and whose threads would take the job's cores.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from allranks.arrays.blocks import BLOCK
from allranks.arrays.rounding import Precision
from allranks.trace.entries.values import Sketch

_MOST_SUMS = 31  # a prime, so that each column of a matrix is spread over all sums
_SAMPLE_SIZES = (256, 1024, 4096, 16384, 65536)
_MOST_MISSED = 10  # a sample that should hold this many unequal elements holds none once in 20,000 times

_HEAVIEST = 1.2  # of the weights, which lie around 1 and -1 so that no element counts for little
_STARTS = 1 << 15  # places among the weights at which those of a block may start
_DEPTH = 16  # so many terms are added in the array's own type, which is fast. The rest is done in doubles.
_HEADROOM = 32  # the weights are smaller by this factor, so that those terms cannot overflow
_OWN_STEPS = 4  # by which adding them may widen the gap that one element makes
_OWN_ERROR = 64 * 2.0**-52  # of the sums in doubles, relative to the numbers in them

_MOST_COUNTED = 4096  # numbers of a block; of more, the smaller ones are counted in a sample
_COUNTED_SAMPLE = 2048
_LARGEST_OF_SAMPLE = 16  # numbers with a greater exponent than these are rare, and are all counted
_FIRST_FEW = 8  # numbers, which show of most arrays that they hold no counts


class Sketcher:
    """Sketches `count` arrays of `size` elements each, block by block."""

    def __init__(self, count: int, size: int, precision: Precision) -> None:
        self._precision = precision
        self._type = np.finfo(np.promote_types(precision.dtype, np.float32))  # of the real numbers that we work on
        parts = 2 if issubclass(precision.dtype, np.complexfloating) else 1
        self._length = parts * size  # in those numbers
        self._done = 0
        self._weights = _weights(self._type.dtype, parts * BLOCK)

        self._sums = np.zeros((count, min(_MOST_SUMS, size // 2)))
        self._sample_sizes = [each for each in _SAMPLE_SIZES if each <= size]
        self._sample = np.empty((count, max(self._sample_sizes, default=0)), self._type.dtype)
        self._by_exponent = np.zeros((count, 1 << self._type.nexp))  # how many numbers have each
        self._marks = [0] * count
        self._are_counts = np.ones(count, bool)

    def add(self, block: np.ndarray) -> None:
        """Take in the next block, which has a row for each array. It is overwritten, which keeps it in the cache."""
        numbers = block.view(self._type.dtype)
        self._add_to_sample(numbers)
        sums = self._sums_of(numbers)
        if not np.isfinite(sums).all():
            self._clear_marks(numbers)
            sums = self._sums_of(numbers)
        self._sums += sums
        sizes = np.abs(numbers, out=numbers)
        for some in (sizes[:, :_FIRST_FEW], sizes):
            if self._are_counts.any():
                self._are_counts &= self._precision.are_counts(some)
        self._count_exponents(sizes.view(f"i{sizes.itemsize}"))
        self._done += numbers.shape[1]

    def sketches(self) -> list[Sketch | None]:
        """The sketch of each array, or None if its numbers are too large for one."""
        with np.errstate(all="ignore"):
            sums, limits = self._sums * _HEADROOM, self._limits()
        are_finite = np.isfinite(sums).all(axis=1) & np.isfinite(limits).all(axis=1)
        columns = (
            map(tuple, sums.tolist()),
            map(tuple, self._hash_samples().tolist()),
            map(tuple, limits.tolist()),
            self._marks,
            self._are_counts.tolist(),
        )
        return [sketch if is_finite else None for sketch, is_finite in zip(map(Sketch, *columns), are_finite)]

    def _add_to_sample(self, numbers: np.ndarray) -> None:
        """Each block gives its share of the sample."""
        length, wanted = numbers.shape[1], self._sample.shape[1]
        start = wanted * self._done // self._length
        stop = wanted * (self._done + length) // self._length
        self._sample[:, start:stop] = _draw(numbers, start, stop)

    def _hash_samples(self) -> np.ndarray:
        count, largest = self._sample.shape
        hashes = np.empty((count, len(self._sample_sizes)), np.int64)
        for column, size in enumerate(self._sample_sizes):
            sample = np.ascontiguousarray(self._sample[:, :: largest // size])
            hashes[:, column] = [crc32(row) for row in sample]
        return hashes

    def _clear_marks(self, numbers: np.ndarray) -> None:
        """Set the NaNs and infinities to zero, and add their places and kinds to a hash."""
        is_marked = ~np.isfinite(numbers)
        kinds = np.packbits([is_marked, numbers == np.inf, numbers == -np.inf], axis=2)
        for row in np.flatnonzero(is_marked.any(axis=1)):
            self._marks[row] = crc32(self._done.to_bytes(8) + kinds[:, row].tobytes(), self._marks[row])
        np.copyto(numbers, 0, where=is_marked)

    def _count_exponents(self, bits: np.ndarray) -> None:
        """Counting all would take longer than the rest of the sketch. But a few outliers may set the limits."""
        count, length = bits.shape
        rows, shift = np.arange(count)[:, np.newaxis], self._type.nmant
        if length <= _MOST_COUNTED:
            self._by_exponent += self._histogram(rows, bits >> shift)
            return
        sample = _draw(bits, 0, _COUNTED_SAMPLE) >> shift
        first_rare = np.partition(sample, -_LARGEST_OF_SAMPLE)[:, -_LARGEST_OF_SAMPLE, np.newaxis] + 1
        is_usual = np.arange(self._by_exponent.shape[1]) < first_rare
        self._by_exponent += self._histogram(rows, sample) * is_usual * (length / _COUNTED_SAMPLE)
        rare = np.flatnonzero(bits >= first_rare << shift)
        self._by_exponent += self._histogram(rare // length, bits.take(rare) >> shift)

    def _histogram(self, rows: np.ndarray, exponents: np.ndarray) -> np.ndarray:
        """Count numbers by the array that they belong to, and by their exponent."""
        bins = exponents + (rows << self._type.nexp)
        return np.bincount(bins.ravel(), minlength=self._by_exponent.size).reshape(self._by_exponent.shape)

    def _sums_of(self, numbers: np.ndarray) -> np.ndarray:
        """Multiply and add in one pass. What is left over at the end of a row is only multiplied."""
        (count, length), sums = numbers.shape, self._sums.shape[1]
        start = crc32(self._done.to_bytes(8)) % _STARTS
        weights = self._weights[start : start + length]
        width = length // (_DEPTH * sums) * sums
        end = _DEPTH * width
        terms = np.zeros((count, width + math.ceil((length - end) / sums) * sums))
        folded = numbers[:, :end].reshape(count, _DEPTH, width)
        terms[:, :width] = np.einsum("adw,dw->aw", folded, weights[:end].reshape(_DEPTH, width))
        terms[:, width : width + length - end] = numbers[:, end:] * weights[end:]
        return np.asarray(terms.reshape(count, -1, sums).sum(axis=1))

    def _limits(self) -> np.ndarray:
        """The gaps that rounding explains if it has moved all elements, or only so few that a sample can miss them.

        At worst those are the largest. A single one may move as far as the precision allows, and many by half of that
        on average.
        """
        exponents = np.flatnonzero(self._by_exponent.any(axis=0))[::-1]
        counts = self._by_exponent[:, exponents]
        sizes = np.ldexp(1.0, exponents - self._type.maxexp + 1)
        slacks = self._precision.most_steps * self._precision.step(sizes)
        largest = (counts > 0).argmax(axis=1)

        def norm(values: np.ndarray, counts: np.ndarray) -> Any:
            ratios = np.minimum(values / values[largest, np.newaxis], 1)  # whose squares cannot overflow
            return values[largest] * np.sqrt((ratios**2 * counts).sum(axis=-1))

        shares = np.array([1, *(_MOST_MISSED / size for size in self._sample_sizes)]).reshape(-1, 1, 1)
        larger = counts.cumsum(axis=1) - counts
        moved = np.clip(shares * self._length - larger, 0, counts)
        together = self._chance() / 2 * norm(slacks, moved)
        alone = _HEAVIEST * slacks[largest] + _OWN_STEPS * float(self._type.eps) * sizes[largest]
        underflow = _HEADROOM * float(self._type.smallest_subnormal) * math.sqrt(self._length)
        limits: np.ndarray = np.maximum(together, alone) + _OWN_ERROR * norm(sizes, counts) + underflow
        return limits.T

    def _chance(self) -> float:
        """By this factor the sums overstate a gap, once in 10,000 times. Short sums never can by much."""
        sums = self._sums.shape[1]
        return min(1 + 3 / math.sqrt(sums), _HEAVIEST * math.sqrt(math.ceil(self._length / sums)))


def _draw(numbers: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Take some of each row, at random places which this part of the `_fractions` gives."""
    places = (_fractions()[start:stop] * numbers.shape[1]).astype(np.intp)
    return np.asarray(numbers.take(places, axis=1, mode="wrap"))  # the fastest mode


@functools.cache
def _weights(dtype: np.dtype[Any], length: int) -> np.ndarray:
    """Draw the weights for blocks of this length. The old generator's stream is the same in all versions of NumPy."""
    spread = 2 * (_HEAVIEST - 1)
    drawn = np.random.RandomState(0).uniform(-spread, spread, _STARTS + length).astype(dtype)
    return np.asarray((drawn + np.copysign(2 - _HEAVIEST, drawn)) / _HEADROOM)


@functools.cache
def _fractions() -> np.ndarray:
    return np.random.RandomState(1).random_sample(_SAMPLE_SIZES[-1])
