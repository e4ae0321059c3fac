"""Reduce an array to a `Digest`, from which a reader can tell equal copies, rounding and real differences apart.

A hash shows that floats differ, but not by how much. So they also get a few sums with random weights. The gap between
two arrays' sums is about the norm of their difference, wherever in the array that lies.
"""

from __future__ import annotations

import functools
import math
import statistics

import numpy as np

from allranks.arrays.digests import fingerprint
from allranks.arrays.gaps import tolerance
from allranks.arrays.leaves import portable
from allranks.trace.entries import Digest

MOST_SHOWN = 8  # elements; the Privacy section of docs/sharp-bits.md states this number
_SUMS, _ROW = 4, 4096
_SPREAD = 3  # standard deviations of a sum of rounding errors


def digest_of(data: np.ndarray, shape: str, *, is_secret: bool = False) -> Digest:
    """`shape` is that of the whole array, of which `data` may be a shard."""
    data = portable(data)
    if data.size <= MOST_SHOWN and not is_secret:
        return _spelled_out(data, shape)
    if data.dtype.kind not in "fc":
        return Digest(shape, fingerprint(data))
    numbers = _finite(data)
    with np.errstate(all="ignore"):
        norm = float(np.linalg.norm(numbers))
    if not math.isfinite(norm):
        return Digest(shape, fingerprint(data))
    slack = _SPREAD * tolerance(data, shape) * norm
    return Digest(shape, fingerprint(data), sums=_weighted_sums(numbers), slacks=(slack,) * _SUMS, size=data.size)


def _spelled_out(data: np.ndarray, shape: str) -> Digest:
    """The elements are their own digest. NumPy prints as few digits as tell a number from its neighbours."""
    words = [str(element) if element else "False" if data.dtype == bool else "0" for element in data.flat]
    text = f"[{', '.join(words)}]" if data.ndim else words[0]
    if data.dtype.kind not in "fc":
        return Digest(shape, text, is_shown=True)
    numbers = [data.item()] if data.size == 1 and data.dtype.kind == "f" else _finite(data).tolist()
    if not all(map(math.isfinite, numbers)):
        return Digest(shape, text, is_shown=True)
    error, typical = tolerance(data, shape), statistics.median_low(map(abs, numbers))
    slacks = tuple(error * (abs(number) + typical) for number in numbers)
    return Digest(shape, text, is_shown=True, sums=tuple(numbers), slacks=slacks)


def _finite(data: np.ndarray) -> np.ndarray:
    """A row of real numbers. NaN and the infinities become three values that no other element has."""
    numbers = data.ravel()
    if data.dtype.kind == "c":
        numbers = np.concatenate([numbers.real, numbers.imag])
    numbers = numbers.astype(np.float64)
    finite = np.isfinite(numbers)
    if finite.all():
        return numbers
    largest = float(np.abs(numbers[finite]).max(initial=0)) or 1.0
    np.nan_to_num(numbers, copy=False, nan=2 * largest, posinf=3 * largest, neginf=-3 * largest)
    return numbers


def _weighted_sums(numbers: np.ndarray) -> tuple[float, ...]:
    weights = _weights()
    if len(numbers) > _ROW:
        rows = np.pad(numbers, (0, -len(numbers) % _ROW)).reshape(-1, _ROW)
        numbers = np.einsum("r,rc->c", np.resize(np.sign(weights[_SUMS]), len(rows)), rows)
    return tuple(np.einsum("sc,c->s", weights[:_SUMS, : len(numbers)], numbers).tolist())


@functools.cache
def _weights() -> np.ndarray:
    """The old generator's stream is the same in all versions of NumPy."""
    return np.random.RandomState(0).normal(size=(_SUMS + 1, _ROW))
