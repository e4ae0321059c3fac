"""Reduce an array to a `Digest`, from which a reader can tell equal copies, rounding and real differences apart.

A hash shows that floats differ, but not by how much. So they also get sums with random weights, and the gap between
two arrays' sums is about the norm of their difference. That alone would take one ruined row of a large matrix for a
little rounding everywhere. So ever larger random samples are hashed too: the more of those agree, the fewer elements
differ, and the smaller is the gap that their rounding explains.
"""

from __future__ import annotations

import functools
import hashlib
import math
import zlib
from collections.abc import Iterator

import numpy as np

from allranks.arrays.leaves import portable
from allranks.arrays.rounding import Precision, precision_of, real_numbers
from allranks.trace.entries.values import Digest, Sketch

CHECKED_BYTES = 256 << 20  # of replicated arrays, at the launches of one cell, and again at its end
MOST_SHOWN = 8  # elements; docs/reference/privacy.md states this number
_MOST_SUMS = 31  # a prime, so that each column of a matrix is spread over all sums
_BLOCK = _MOST_SUMS * 1024  # elements
_SAMPLE_SIZES = (256, 1024, 4096, 16384, 65536)
_MOST_MISSED = 10  # a sample that should hold this many unequal elements holds none once in 20,000 times
_HEAVIEST = 1.2  # of the weights, which lie around 1 and -1 so that no element counts for little
_EXPONENTS = 2047  # of finite doubles
_OWN_ERROR = 64 * 2.0**-52  # of the sums, relative to the numbers in them


def fingerprint(data: np.ndarray) -> str:
    """Hash an array's shape, type and elements. All NaNs count as equal, and so do the two zeros."""
    hashed = hashlib.sha1(repr((data.shape, portable(np.empty(0, data.dtype)).dtype.str)).encode())
    for block in _blocks(np.asarray(data)):
        if block.dtype.kind in "fc":
            block = block + 0
            block[np.isnan(block)] = np.nan
        if block.dtype.hasobject:
            hashed.update(repr(block.tolist()).encode())
        else:
            hashed.update(block.tobytes())
    return hashed.hexdigest()[:16]


def _blocks(data: np.ndarray, length: int = 1 << 16) -> Iterator[np.ndarray]:
    """Yield the elements in order, a few at a time, so that no copy of a large array is made."""
    row = data.reshape(-1) if data.flags.c_contiguous else data.flat
    for start in range(0, data.size, length):
        yield portable(row[start : start + length])


def digest_of(data: np.ndarray, shape: str, *, is_secret: bool = False) -> Digest:
    """Digest an array, or a shard of one. `shape` is that of the whole, such as f32[4,8].

    A few elements are spelled out, unless the array `is_secret`. Of more floats there is also a sketch.
    """
    if data.size <= MOST_SHOWN and not is_secret:
        return _spelled_out(portable(data), shape)
    precision = precision_of(shape)
    if precision is None:
        return Digest(shape, fingerprint(data))
    with np.errstate(all="ignore"):
        sketch = _sketch(data, precision)
    if not all(map(math.isfinite, sketch.sums + sketch.limits)):
        return Digest(shape, fingerprint(data))
    return Digest(shape, fingerprint(data), sketch=sketch, size=data.size)


def _spelled_out(data: np.ndarray, shape: str) -> Digest:
    """Let the elements be their own digest. NumPy prints as few digits as tell a number from its neighbours."""
    zero = "False" if data.dtype == bool else "0"  # also for -0.0
    words = []
    for element in data.flat:
        if element:
            words.append(str(element))
        else:
            words.append(zero)
    if not data.ndim:
        return Digest(shape, words[0], is_shown=True)
    return Digest(shape, f"[{', '.join(words)}]", is_shown=True)


def _sketch(data: np.ndarray, precision: Precision) -> Sketch:
    """Sketch an array block by block, so that it takes a few megabytes whatever the array's size."""
    sums = np.zeros(min(_MOST_SUMS, data.size // 2))
    by_exponent = np.zeros(_EXPONENTS, np.int64)
    marks, are_counts = 0, True
    for index, block in enumerate(_blocks(data, _BLOCK)):
        numbers = real_numbers(block)
        marks = _clear_marks(numbers, index, marks)
        if are_counts:
            are_counts = precision.are_counts(numbers)
        by_exponent += np.bincount((numbers.view(np.int64) >> 52) & 0x7FF, minlength=_EXPONENTS)
        start = zlib.crc32(index.to_bytes(8)) % _BLOCK
        numbers *= _weights()[start : start + len(numbers)]
        rows, rest = np.split(numbers, [len(numbers) - len(numbers) % len(sums)])
        sums += rows.reshape(-1, len(sums)).sum(axis=0)
        sums[: len(rest)] += rest
    sizes = [size for size in _SAMPLE_SIZES if size <= data.size]
    shares = [_MOST_MISSED / size for size in sizes]
    limits = _limits(by_exponent, [1, *shares], precision, len(sums))
    return Sketch(tuple(sums.tolist()), _hash_samples(data, sizes), limits, marks, are_counts)


def _clear_marks(numbers: np.ndarray, block: int, so_far: int) -> int:
    """Set the NaNs and infinities to zero, and add their places and kinds to a hash."""
    places = np.flatnonzero(~np.isfinite(numbers))
    if not places.size:
        return so_far
    kinds = np.nan_to_num(numbers[places], nan=0, posinf=1, neginf=-1).astype(np.int8)
    numbers[places] = 0
    return zlib.crc32(block.to_bytes(8) + places.tobytes() + kinds.tobytes(), so_far)


def _hash_samples(data: np.ndarray, sizes: list[int]) -> tuple[int, ...]:
    places = (_fractions()[: max(sizes, default=0)] * data.size).astype(np.intp)
    sample = data.flat[places]
    return tuple(int(fingerprint(sample[:size])[:6], 16) for size in sizes)


def _limits(by_exponent: np.ndarray, shares: list[float], precision: Precision, sums: int) -> tuple[float, ...]:
    """The gap that rounding explains if it has moved only these shares of the elements, and at worst the largest.

    A single element may move as far as `precision` allows, and many by half of that on average.
    """
    exponents = np.flatnonzero(by_exponent)[::-1]
    counts, sizes = by_exponent[exponents], np.ldexp(1.0, exponents - 1023)
    slacks = precision.most_steps * precision.step(sizes)
    larger = np.cumsum(counts) - counts
    chance = 1 + 3 / math.sqrt(sums)  # by this factor the sums overstate a gap, once in 10,000 times
    chance = min(chance, _HEAVIEST * math.sqrt(math.ceil(counts.sum() / sums)))  # and short sums never by more
    own_error = _OWN_ERROR * math.hypot(*(sizes * np.sqrt(counts)))
    limits = []
    for share in shares:
        moved = np.clip(share * counts.sum() - larger, 0, counts)
        together = chance / 2 * math.hypot(*(slacks * np.sqrt(moved)))
        limits.append(max(together, _HEAVIEST * float(slacks[0])) + own_error)
    return tuple(limits)


@functools.cache
def _weights() -> np.ndarray:
    """Draw the weights of the sums. The old generator's stream is the same in all versions of NumPy."""
    random = np.random.RandomState(0)
    count = 3 * _BLOCK  # a complex block is twice as long, and may start anywhere in the first
    return np.copysign(random.uniform(2 - _HEAVIEST, _HEAVIEST, count), random.uniform(-1, 1, count))


@functools.cache
def _fractions() -> np.ndarray:
    return np.random.RandomState(1).random_sample(_SAMPLE_SIZES[-1])
