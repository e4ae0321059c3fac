"""Sketch a shard of an array, for `--numbers`. `trace/sketches.py` explains the numbers.

An element's sign is a product with one factor for each axis, and each factor is a hash of the global index on that
axis. So a device needs only its own shard, and matrix products do the work. The digests of the value checks would not
do, since they hash bytes and do not add up.

`xp` is NumPy on the host, and jax.numpy in a program.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from allranks.arrays.blocks import BLOCK, boxes
from allranks.trace import sketches

LARGEST = {4: 1e15, 8: 1e150}  # by the size of a float: the sum of such squares does not overflow
_WHOLE_NUMBERS = 16_777_213  # a prime, below which a float32 holds all of them
_KEY_RESIDUES = 251  # all that is kept of a random key's words, which may be secret
_LARGEST_PRODUCT = 1 << 18  # multiplications, for which OpenBLAS takes one thread
_LARGEST_STACKED = 8192  # elements. To copy more takes longer than the calls that it saves.
_PERIOD = 4096  # indices. A longer axis is folded in two, so that its signs need little memory.


def numbers_of(array: Any, xp: Any = np, *, is_key: bool = False) -> Any:
    """The array as real numbers in single or double precision. A complex one gets a last axis for its parts."""
    kind = array.dtype.kind
    if kind == "c":
        return xp.stack([array.real, array.imag], axis=-1)
    if kind == "f" and array.dtype.itemsize in LARGEST:
        return array
    if is_key:
        array = array % _KEY_RESIDUES
    elif kind in "iu" and array.dtype.itemsize >= 4:
        array = xp.fmod(array, _WHOLE_NUMBERS)
    return array.astype(np.float32)


def signs(indices: Any, axis: int, dtype: Any, xp: Any = np) -> Any:
    """The factors of these indices of an axis, with a further last axis for the sums."""
    indices = indices.astype(np.uint32)
    return _hashed(indices % _PERIOD, axis, 0, dtype, xp) * _hashed(indices // _PERIOD, axis, 1, dtype, xp)


def _hashed(indices: Any, axis: int, digit: int, dtype: Any, xp: Any) -> Any:
    mixed = (indices + np.uint32((2 * axis + digit + 1) * 0x9E3779B9 % 2**32)) * np.uint32(0x85EBCA6B)
    mixed = (mixed ^ (mixed >> 15)) * np.uint32(0xC2B2AE35)
    mixed = (mixed ^ (mixed >> 13)) * np.uint32(0x27D4EB2F)
    bits = np.uint32(1 << 31) >> np.arange(sketches.SUMS, dtype=np.uint32)  # one for each sum
    bits[sketches.TOTAL] = 0
    if axis == 0:
        bits[sketches.UNORDERED] = 0
    return 1 - 2 * (mixed[..., np.newaxis] & bits > 0).astype(dtype)


def project(numbers: Any, factors: Sequence[Any], xp: Any = np) -> Any:
    """The signed sums over the last axes. `factors` has a matrix for each, with a row for each index."""
    by_axis = dict(enumerate(factors, numbers.ndim - len(factors)))
    longest = max(reversed(by_axis), key=numbers.shape.__getitem__)  # it goes first, so that little is left
    numbers = numbers.transpose(*range(longest), *range(longest + 1, numbers.ndim), longest)
    if xp is np:
        sums = _product_on_one_thread(numbers, by_axis.pop(longest))
    else:
        sums = xp.matmul(numbers, by_axis.pop(longest), precision="highest")  # or an accelerator would drop digits
    for factor in reversed(by_axis.values()):
        sums = xp.einsum("...ik,ik->...k", sums, factor) if xp is np else (sums * factor).sum(axis=-2)
    return sums


def _product_on_one_thread(numbers: np.ndarray, factor: np.ndarray) -> Any:
    """Multiply in small pieces. A larger one wakes OpenBLAS's threads, which then spin on the job's cores."""
    step = max(1, _LARGEST_PRODUCT // factor.size)
    if numbers.ndim == 1 or numbers.shape[-2] <= step:
        return numbers @ factor
    pieces = [numbers[..., row : row + step, :] @ factor for row in range(0, numbers.shape[-2], step)]
    return np.concatenate(pieces, axis=-2)


def cleared(numbers: Any, xp: Any = np) -> tuple[Any, Any]:
    """The numbers with zeros for those that would spoil the sums, and how many those are."""
    is_usable = xp.abs(numbers) < LARGEST[numbers.dtype.itemsize]
    return xp.where(is_usable, numbers, 0), xp.sum(~is_usable, dtype=numbers.dtype)


def sketch_in_program(shard: Any, starts: Sequence[int], xp: Any, *, is_key: bool = False) -> Any:
    """The sketch of a shard that lies on a device. `starts` are the global indices of its first element."""
    numbers, marked = cleared(numbers_of(xp.atleast_1d(shard), xp, is_key=is_key), xp)
    sums = _sums(numbers, _padded(starts, numbers.ndim), xp)
    return xp.concatenate([sums, xp.stack([xp.sum(numbers * numbers), marked])])


def add_sketch(row: np.ndarray, shard: np.ndarray, starts: Sequence[int], *, is_key: bool = False) -> None:
    """Add the sketch of a shard to a row. This goes block by block, so that no copy is large."""
    for numbers, first in _blocks(shard, starts, is_key):
        squares = np.vdot(numbers, numbers)
        if not squares < LARGEST[numbers.itemsize] ** 2:
            numbers, marked = cleared(numbers)
            squares = np.vdot(numbers, numbers)
            row[sketches.MARKED] += marked
        row[sketches.SQUARES] += squares
        row[: sketches.SUMS] += _sums(numbers, first, np)


def sketches_of_stack(stack: np.ndarray, starts: Sequence[int], *, is_key: bool = False) -> np.ndarray:
    """Sketch small shards that lie along the first axis. NumPy takes about as long for all as for one."""
    numbers = numbers_of(stack.reshape(len(stack), *(stack.shape[1:] or (1,))), is_key=is_key)
    rows = np.zeros((len(stack), sketches.LENGTH))
    flat = numbers.reshape(len(stack), -1)
    with np.errstate(all="ignore"):
        rows[:, sketches.SQUARES] = np.einsum("ai,ai->a", flat, flat)
        rows[:, : sketches.SUMS] = project(
            numbers, _factors(numbers.shape[1:], _padded(starts, numbers.ndim - 1), numbers.dtype)
        )
    for spoilt in np.flatnonzero(~(rows[:, sketches.SQUARES] < LARGEST[numbers.itemsize] ** 2)):
        rows[spoilt] = 0
        add_sketch(rows[spoilt], stack[spoilt], starts, is_key=is_key)
    return rows


def can_be_stacked(shape: Sequence[int]) -> bool:
    return 0 < math.prod(shape) <= _LARGEST_STACKED and max(shape, default=1) <= _PERIOD


def add_profile(axes: Sequence[np.ndarray], shape: Sequence[int], shard: np.ndarray, starts: Sequence[int]) -> None:
    """Add a shard to the bins of each axis of a `Profile`. `shape` is that of the whole array."""
    for numbers, first in _blocks(shard, starts, is_key=False):
        signed = cleared(numbers)[0].astype(np.float64)
        indices = np.ogrid[tuple(slice(start, start + length) for start, length in zip(first, signed.shape))]
        for axis, along in enumerate(indices):
            signed *= signs(along, axis, np.float64)[..., 0]
        for axis, bins in enumerate(axes):
            sums = signed.sum(axis=tuple(other for other in range(signed.ndim) if other != axis))
            np.add.at(bins, indices[axis].ravel() // sketches.bin_width(shape[axis]), sums)


def _blocks(shard: np.ndarray, starts: Sequence[int], is_key: bool) -> Iterator[tuple[np.ndarray, tuple[int, ...]]]:
    """Yield the numbers of each block, with the global indices of its first."""
    if not shard.ndim:
        shard = shard.reshape(1)
    if shard.size > BLOCK:
        for box in boxes(shard.shape):
            block = shard[tuple(slice(start, stop) for start, stop in box)]
            yield from _blocks(block, [own + start for own, (start, _) in zip(starts, box)], is_key)
    elif shard.size:
        numbers = numbers_of(shard, is_key=is_key)
        yield numbers, _padded(starts, numbers.ndim)


def _padded(starts: Sequence[int], dimensions: int) -> tuple[int, ...]:
    return (*starts, 0, 0)[:dimensions]


def _sums(numbers: Any, starts: tuple[int, ...], xp: Any) -> Any:
    factors = _factors(numbers.shape, starts, numbers.dtype)
    if len(factors) == numbers.ndim:
        return project(numbers, factors, xp)
    folded: list[int] = []
    padding = []
    for start, length in zip(starts, numbers.shape):
        if length <= _PERIOD:
            folded.append(length)
            padding.append((0, 0))
        else:
            periods = len(_periods(start, length))
            folded += [periods, _PERIOD]
            padding.append((start % _PERIOD, periods * _PERIOD - start % _PERIOD - length))
    if any(map(any, padding)):
        numbers = xp.pad(numbers, padding)
    return project(numbers.reshape(folded), factors, xp)


@functools.lru_cache(maxsize=4096)
def _factors(shape: tuple[int, ...], starts: tuple[int, ...], dtype: np.dtype[Any]) -> list[np.ndarray]:
    """Those of each axis, and two for an axis that is folded."""
    factors = []
    for axis, (start, length) in enumerate(zip(starts, shape)):
        if length <= _PERIOD:
            factors.append(_signs_from(start, length, axis, dtype))
        else:
            factors.append(_hashed(_periods(start, length), axis, 1, dtype, np))
            factors.append(_signs_in_period(axis, dtype))
    return factors


@functools.lru_cache(maxsize=4096)
def _signs_from(start: int, length: int, axis: int, dtype: np.dtype[Any]) -> np.ndarray:
    """Mostly a view of one table, so that arrays of ever new lengths take no more memory."""
    if start + length <= _PERIOD:
        return _first_signs(axis, dtype)[start : start + length]
    return np.asarray(signs(np.arange(start, start + length), axis, dtype))


@functools.cache
def _first_signs(axis: int, dtype: np.dtype[Any]) -> np.ndarray:
    return np.asarray(signs(np.arange(_PERIOD), axis, dtype))


@functools.cache
def _signs_in_period(axis: int, dtype: np.dtype[Any]) -> np.ndarray:
    return np.asarray(_hashed(np.arange(_PERIOD, dtype=np.uint32), axis, 0, dtype, np))


def _periods(start: int, length: int) -> np.ndarray:
    return np.arange(start // _PERIOD, math.ceil((start + length) / _PERIOD), dtype=np.uint32)
