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
from allranks.rank.probes.jax.private import buffers, dispatching, refs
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


class _Kind(NamedTuple):
    """What a shard's sketch depends on, besides its numbers."""

    shape: tuple[int, ...]
    dtype: Any
    starts: Starts
    is_key: bool


class _Places(NamedTuple):
    """Of some shards: the array that each belongs to, and its position among that array's shards."""

    arrays: list[int]
    positions: list[int]

    def add(self, array: int, position: int) -> None:
        self.arrays.append(array)
        self.positions.append(position)

    def among(self, shards: Sequence[Sequence[Any]]) -> list[Any]:
        return [shards[array][position] for array, position in zip(self.arrays, self.positions)]


class Plan:
    """How to sketch some arrays together. It also serves later arrays of the same shapes and shardings.

    On a CPU, NumPy is faster than a program would be, and needs no compilation.
    """

    def __init__(self, values: Sequence[Any], are_keys: Sequence[bool]) -> None:
        self.blank = np.zeros((len(values), sketches.ROW))
        self.is_wide = False
        self.on_host: dict[_Kind, _Places] = {}
        self.on_devices: dict[Any, tuple[list[_Kind], _Places]] = {}
        for array, (value, is_key) in enumerate(zip(values, are_keys)):
            handles, layout = _shards(value), _layout_of(value)
            self.blank[array, sketches.SHARE], self.blank[array, sketches.PART] = layout.share, layout.part
            for position, starts in zip(layout.positions, layout.starts):
                shard = handles[position]
                kind = _Kind(shard.shape, shard.dtype, starts, is_key)
                self.is_wide |= shard.dtype.char in "dD"
                if layout.is_on_host:
                    self.on_host.setdefault(kind, _Places([], [])).add(array, position)
                else:
                    [device] = shard.sharding.device_set
                    kinds, places = self.on_devices.setdefault(device, ([], _Places([], [])))
                    kinds.append(kind)
                    places.add(array, position)


class Rows:
    """The sketches of some arrays. Those from devices are read only when they are asked for."""

    def __init__(self) -> None:
        self._blocks: list[np.ndarray] = []
        self._awaited: list[tuple[np.ndarray, list[int], Any]] = []  # a block, some of its rows, and their sketches
        self._is_wide = False
        self.count = 0

    @property
    def is_ready(self) -> bool:
        return all(sketched.is_ready() for _, _, sketched in self._awaited)

    def add(self, plan: Plan, values: Sequence[Any]) -> None:
        block, shards = plan.blank.copy(), list(map(_shards, values))
        for kind, places in plan.on_host.items():
            _add_on_host(block, places.arrays, places.among(shards), kind)
        for device, (kinds, places) in plan.on_devices.items():
            self._awaited.append((block, places.arrays, _program(tuple(kinds), device)(places.among(shards))))
        self._blocks.append(block)
        self._is_wide |= plan.is_wide
        self.count += len(block)

    def read(self) -> np.ndarray:
        with jax.transfer_guard("allow"):
            for block, arrays, sketched in self._awaited:
                block[arrays, : sketches.LENGTH] += np.asarray(sketched)
        return np.concatenate(self._blocks, dtype=np.float64 if self._is_wide else np.float32)


def _add_on_host(block: np.ndarray, arrays: list[int], shards: Sequence[Any], kind: _Kind) -> None:
    if len(shards) > 1 and projections.can_be_stacked(kind.shape):
        stack = np.array(shards)
        block[arrays, : sketches.LENGTH] += projections.sketches_of_stack(stack, kind.starts, is_key=kind.is_key)
        return
    for array, shard in zip(arrays, shards):
        projections.add_sketch(block[array], on_host(shard), kind.starts, is_key=kind.is_key)


def profile(value: Any, sketch: int) -> Profile | None:
    """None for an array that has no axis to look along, or that is too large to read on the host."""
    handles, layout = _shards(value), _layout_of(value)
    shards = [handles[position] for position in layout.positions]
    shape = np.shape(plain_array(value))
    if not shards or not 1 < math.prod(shape) <= _LARGEST_PROFILED / layout.share:
        return None
    axes = [np.zeros(math.ceil(length / sketches.bin_width(length))) for length in shape]
    with jax.transfer_guard("allow"):
        for shard, starts in zip(shards, layout.starts):
            projections.add_profile(axes, shape, on_host(shard), starts)
    return Profile(sketch, tuple(bins.tobytes() for bins in axes))


def _on_devices(value: Any) -> Any:
    """The JAX array that a value is or holds, or None for host data."""
    if type(value).__name__ == "Token":  # its buffer cannot be read
        return None
    if not buffers.is_concrete_array_type(type(value)):
        value = plain_array(refs.contents(value))
    if buffers.is_concrete_array_type(type(value)):
        return value
    return None


def _shards(value: Any) -> list[Any]:
    if (array := _on_devices(value)) is not None:
        return buffers.local_handles(array)
    data = np.asarray(value)
    if not data.itemsize or data.dtype == object:  # the gradient of an integer, or a token
        return [np.zeros(data.shape, bool)]
    return [data.astype(jax.dtypes.canonicalize_dtype(data.dtype), copy=False)]  # as the launch will take it


def _layout_of(value: Any) -> _Layout:
    if (array := _on_devices(value)) is not None:
        return _layout(array.sharding, array.shape, array.dtype)
    return _Layout([0], [(0,) * np.ndim(value)], 1, 0, is_on_host=True)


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
    is_on_host = is_in_host_memory(sharding, dtype) or sharding.memory_kind == "pinned_host"
    return _Layout(list(by_starts.values()), list(by_starts), share, part, is_on_host)


@functools.lru_cache(maxsize=1024)
def _program(kinds: tuple[_Kind, ...], device: Any) -> Callable[[Sequence[Any]], Any]:
    """It takes a shard of each of these kinds, and gives a row for each."""
    one = jax.jit(projections.sketch_in_program, static_argnames=("starts", "xp", "is_key"))

    def sketch(*shards: Any) -> Any:
        return jnp.stack([one(shard, kind.starts, jnp, is_key=kind.is_key) for shard, kind in zip(shards, kinds)])

    types = [jax.ShapeDtypeStruct(kind.shape, kind.dtype) for kind in kinds]
    with buffers.outside_meshes(), jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        lowered = jax.jit(sketch, keep_unused=True).lower(*types)
        constants = [jax.device_put(np.asarray(each), device) for each in dispatching.constants_of(lowered)]
    launch = unseen.compile_unseen(lowered.as_text(), device)
    return lambda shards: launch([*constants, *shards])


def forget() -> None:
    """Drop the programs and shardings, which would keep an old backend alive."""
    _program.cache_clear()
    _layout.cache_clear()
