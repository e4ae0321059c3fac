"""Sketch this rank's shards of an array: on the host where they lie in its memory, and else on their devices."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from allranks.arrays import projections, unseen
from allranks.arrays.blocks import is_in_host_memory, on_host
from allranks.arrays.leaves import plain_array
from allranks.rank.probes.jax.private import buffers, refs
from allranks.trace import sketches
from allranks.trace.entries.numbers import Profile

_LARGEST_PROFILED = 1 << 24  # elements on a rank

Starts = tuple[int, ...]  # the global indices of a shard's first element


class _Layout(NamedTuple):
    """The shards that a rank holds of arrays of one shape and sharding, without their copies."""

    positions: list[int]  # among the array's buffers
    starts: list[Starts]
    share: float
    part: int
    is_on_host: bool


class Rows:
    """The sketches of some arrays. Those from devices are read only when they are asked for."""

    def __init__(self) -> None:
        self._rows: list[np.ndarray] = []
        self._awaited: list[tuple[np.ndarray, Any]] = []
        self._is_wide = False

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def is_ready(self) -> bool:
        return not self._awaited or bool(self._awaited[-1][1].is_ready())

    def add(self, value: Any, *, is_key: bool) -> None:
        row = np.zeros(sketches.ROW)
        self._rows.append(row)
        shards, layout = _shards(value)
        for shard, starts in zip(shards, layout.starts):
            self._is_wide |= shard.dtype.char in "dD"
            if layout.is_on_host:
                projections.add_sketch(row, np.asarray(shard), starts, is_key=is_key)
            else:
                [device] = shard.sharding.device_set
                self._awaited.append((row, _program(shard.shape, shard.dtype, starts, is_key, device)([shard])))
        row[sketches.SHARE], row[sketches.PART] = layout.share, layout.part

    def read(self) -> np.ndarray:
        with jax.transfer_guard("allow"):
            for row, sketch in self._awaited:
                row[: sketches.LENGTH] += np.asarray(sketch)
        return np.array(self._rows, np.float64 if self._is_wide else np.float32)


def profile(value: Any, sketch: int) -> Profile | None:
    """None for an array that has no axis to look along, or that is too large to read on the host."""
    shards, layout = _shards(value)
    shape = np.shape(plain_array(value))
    if not shards or not 1 < math.prod(shape) <= _LARGEST_PROFILED / layout.share:
        return None
    axes = [np.zeros(math.ceil(length / sketches.bin_width(length))) for length in shape]
    with jax.transfer_guard("allow"):
        for shard, starts in zip(shards, layout.starts):
            projections.add_profile(axes, shape, on_host(shard), starts)
    return Profile(sketch, tuple(bins.tobytes() for bins in axes))


def _shards(value: Any) -> tuple[list[Any], _Layout]:
    array = plain_array(value)
    if not buffers.is_concrete_array_type(type(array)):
        array = plain_array(refs.contents(array))
    if buffers.is_concrete_array_type(type(array)):
        layout, handles = _layout(array.sharding, array.shape, array.dtype), buffers.local_handles(array)
        return [handles[position] for position in layout.positions], layout
    data = np.asarray(array)
    data = data.astype(jax.dtypes.canonicalize_dtype(data.dtype), copy=False)  # as the launch will take it
    if not data.itemsize:  # the gradient of an integer
        data = np.zeros(data.shape, bool)
    return [data], _Layout([0], [(0,) * data.ndim], 1, 0, is_on_host=True)


@functools.lru_cache(maxsize=4096)
def _layout(sharding: Any, shape: tuple[int, ...], dtype: Any) -> _Layout:
    indices = sharding.devices_indices_map(shape)
    by_starts: dict[Starts, int] = {}
    for position, device in enumerate(buffers.local_devices(sharding)):
        by_starts.setdefault(tuple(index.start or 0 for index in indices[device]), position)
    share, part = 1.0, 0
    if size := math.prod(shape):
        share = len(by_starts) * math.prod(sharding.shard_shape(shape)) / size
    if share < 1:
        part = zlib.crc32(repr(sorted(by_starts)).encode()) % 2**24  # which a float32 holds
    return _Layout(list(by_starts.values()), list(by_starts), share, part, is_in_host_memory(sharding, dtype))


@functools.lru_cache(maxsize=1024)
def _program(
    shape: tuple[int, ...], dtype: Any, starts: Starts, is_key: bool, device: Any
) -> Callable[[Sequence[Any]], Any]:
    sketch = functools.partial(projections.sketch_in_program, starts=starts, xp=jnp, is_key=is_key)
    with buffers.outside_meshes(), jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        text = jax.jit(sketch, keep_unused=True).lower(jax.ShapeDtypeStruct(shape, dtype)).as_text()
    return unseen.compile_unseen(text, device)


def forget() -> None:
    """Drop the programs and shardings, which would keep an old backend alive."""
    _program.cache_clear()
    _layout.cache_clear()
