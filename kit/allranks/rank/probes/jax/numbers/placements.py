"""Sketch a value within a program.

Within shard_map the devices add up their sketches, once for each way in which their parts may make up a whole, since
only the other run can tell which is meant.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from allranks.arrays import projections
from allranks.trace import sketches

_HASHES = 8191


def sketch(data: Any) -> Any:
    """The sketch of a global array, within a program."""
    if not has_numbers(data):
        return jnp.zeros(sketches.LENGTH, np.float32)
    return placed_sketches(data, ())[0]


def has_numbers(data: Any) -> bool:
    kind = jax.typeof(data)
    if not isinstance(kind, jax.core.ShapedArray) or not kind.size:
        return False
    return any(jax.dtypes.issubdtype(kind.dtype, each) for each in (np.number, np.bool_, jax.dtypes.prng_key))


@functools.partial(jax.jit, static_argnums=1)
def placed_sketches(data: Any, split: tuple[tuple[Any, int], ...]) -> Any:
    """This device's sketch for each of the `placements`, and two that only the first and the last device fill.

    `split` has the name and size of each mesh axis.
    """
    is_key = jax.dtypes.issubdtype(data.dtype, jax.dtypes.prng_key)
    dimensions = data.ndim
    if is_key:
        data = jax.random.key_data(data)
    is_key |= data.dtype == np.uint32
    if not split:
        return projections.sketch_in_program(data, (0,) * data.ndim, jnp, is_key=is_key)[np.newaxis]

    numbers, marked = projections.cleared(projections.numbers_of(jnp.atleast_1d(data), jnp, is_key=is_key), jnp)
    ways = sketches.placements(dimensions, len(split))
    factors = []
    for axis, length in enumerate(numbers.shape):
        starts = jnp.stack([length * _position(axis, way, split) for way in ways])
        indices = np.arange(length, dtype=np.int32)[:, np.newaxis] + starts
        factors.append(projections.signs(indices, axis, numbers.dtype, jnp).reshape(length, -1))
    sums = projections.project(numbers, factors, jnp).reshape(len(ways), sketches.SUMS)
    rest = jnp.stack([jnp.sum(numbers * numbers), marked])
    rows = jnp.concatenate([sums, jnp.broadcast_to(rest, (len(ways), 2))], axis=1)
    device = _position(0, (0,) * len(split), split)
    is_at_end = jnp.stack([device == 0, device == math.prod(size for _, size in split) - 1])
    return jnp.concatenate([rows, rows[:1] * is_at_end[:, np.newaxis]])


def _position(axis: int, placement: sketches.Placement, split: Sequence[tuple[Any, int]]) -> Any:
    """How many devices' parts lie before this one's, on one axis of the value."""
    position = np.int32(0)
    for placed_on, (name, size) in zip(placement, split):
        if placed_on == axis:
            position = position * size + jax.lax.axis_index(name)
    return position


def added_up(rows: Any, axes: Mapping[Any, int], is_wanted: Any) -> Any:
    """The sums of the devices' rows, each after a bit for each mesh axis along which they differ.

    One collective does both, since a loop may make it at each pass: a hash of each row, times the device's distance
    from the middle of an axis, adds up to zero if the rows are equal.
    """
    if not axes:
        return jnp.pad(rows, ((0, 0), (1, 0)))
    bits = jax.lax.bitcast_convert_type(rows.astype(np.float32), np.uint32)
    hashes = (bits % _HASHES).sum(axis=1, keepdims=True) % _HASHES
    moments = []
    for name, size in axes.items():
        if size > 1:
            moments.append(hashes.astype(rows.dtype) * (2 * jax.lax.axis_index(name) - (size - 1)))
    own = jnp.concatenate([rows, *moments], axis=1)
    total = jax.lax.cond(is_wanted, lambda: jax.lax.psum(own, tuple(axes)), lambda: jnp.zeros(own.shape, own.dtype))
    sums, moments = total[:, : sketches.LENGTH], total[:, sketches.LENGTH :]
    varying = ((moments != 0) * 2 ** np.arange(moments.shape[1])).sum(axis=1, keepdims=True)
    return jnp.concatenate([varying.astype(rows.dtype), sums], axis=1)
