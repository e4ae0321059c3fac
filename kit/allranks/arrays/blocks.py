"""Read an array a block at a time, so that the host's memory does not grow with it.

An array here is NumPy's, JAX's on one device, or a `LazyArray`. JAX can only copy the whole of one from an accelerator,
and then keeps that copy for as long as the array lives. So a large array is cut on its device, by a program that no
other rank joins.
"""

from __future__ import annotations

import functools
import itertools
import math
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from allranks.arrays import unseen
from allranks.arrays.private import has_default_layout
from allranks.protocol.engine import Index
from allranks.verbose import tolerate

T = TypeVar("T")

BLOCK = 1 << 18  # elements. The work on one stays in the processor's cache.
_MOST_STACKED = 128  # small arrays in one block
_MOST_COPIED_WHOLE = 16 << 20  # bytes
_PATIENCE = 1e-8  # seconds for each byte of an array, for which its blocks may wait behind the device's other work
_POLL_SECONDS = 1e-4
_PACKED_TYPES = ("int1", "uint1", "int2", "uint2", "int4", "uint4", "float4_e2m1fn")  # several to a byte

_CUT = """
module @allranks_block {{
  func.func @main({parameters}) -> {block} {{
    %block = "stablehlo.dynamic_slice"({names}) {{slice_sizes = array<i64: {sizes}>}} : ({types}) -> {block}
    return %block : {block}
  }}
}}
"""


class LazyArray:
    """An array that is joined from its `parts`, and cast to its type, only as far as it is read."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], parts: Mapping[Index, Any]) -> None:
        self.shape, self.dtype, self._parts = shape, dtype, parts
        self.size = math.prod(shape)
        self.nbytes = self.size * dtype.itemsize

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        return next(self.read([whole_bounds(self.shape)]))

    def read(self, wanted: Iterable[Index]) -> Iterator[np.ndarray]:
        """Yield what lies within each of these bounds."""
        parts = {bounds: on_host(part) for bounds, part in self._parts.items()}
        for box in wanted:
            block = np.empty([stop - start for start, stop in box], self.dtype)
            for bounds, part in parts.items():
                block[_within(box, bounds)] = part[_within(bounds, box)]
            yield block


def _within(box: Index, other: Index) -> tuple[slice, ...]:
    """The slices of a box that another one overlaps."""
    return tuple(slice(max(start - own, 0), max(stop - own, 0)) for (own, _), (start, stop) in zip(box, other))


def whole_bounds(shape: tuple[int, ...]) -> Index:
    return tuple((0, size) for size in shape)


def boxes(shape: tuple[int, ...]) -> list[Index]:
    """The bounds of an array's blocks, which follow each other in the order of its elements."""
    lengths = _block_shape(shape)
    by_axis = []
    for size, length in zip(shape, lengths):
        by_axis.append([(start, min(start + length, size)) for start in range(0, size, length)])
    return list(itertools.product(*by_axis))


def _block_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The last axes whole, the one before them in equal parts, and one index of each of the others."""
    lengths, room = [], BLOCK
    for size in reversed(shape):
        length = 1
        if size:
            length = math.ceil(size / math.ceil(size / room))
        lengths.append(length)
        room = room // length if length == size else 1
    return tuple(reversed(lengths))


def blocks(array: Any) -> Iterator[np.ndarray]:
    """Yield what each of the `boxes` holds. That may be a view of the user's data."""
    if array.size <= BLOCK:
        yield on_host(array)
        return
    left = boxes(array.shape)
    if isinstance(array, LazyArray):
        yield from array.read(left)
        return
    with tolerate("cut an array on its device", RuntimeError, ValueError):
        if _is_worth_cutting(array):
            for block in _cut_on_device(array):
                del left[0]
                yield block
    if left:
        whole = on_host(array)
        for box in left:
            yield whole[_slices(box)]


def by_kind(work: Callable[[Sequence[Any]], Sequence[T]], arrays: Sequence[Any]) -> list[T]:
    """Return what `work` gives for each array. It gets all those of one shape and type at once."""
    positions = defaultdict(list)
    for position, array in enumerate(arrays):
        positions[array.shape, array.dtype].append(position)
    results: dict[int, T] = {}
    for alike in positions.values():
        results.update(zip(alike, work([arrays[position] for position in alike])))
    return [results[position] for position in range(len(arrays))]


def stacks(arrays: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """Split arrays of one shape and type into those that fit into a block together. A large one stands alone."""
    count = BLOCK // max(arrays[0].size, 1)
    count = min(max(count, 1), _MOST_STACKED)
    for start in range(0, len(arrays), count):
        yield arrays[start : start + count]


def stacked_blocks(stack: Sequence[Any]) -> Iterator[np.ndarray]:
    """Yield blocks with a first axis for the arrays of a stack. NumPy takes as long for one small array as for many."""
    if len(stack) > 1:
        yield np.array([on_host(array) for array in stack])
        return
    for block in blocks(stack[0]):
        yield block[np.newaxis]


def on_host(array: Any) -> np.ndarray:
    """The whole array. Where that takes a copy, the user's array does not keep it."""
    if _needs_copy(array):  # another array on the same buffer does
        array = sys.modules["jax"].make_array_from_single_device_arrays(array.shape, array.sharding, [array])
    return np.asarray(array)


def have_equal_bytes(a: Any, b: Any) -> bool:
    """Compare two arrays of one shape and type."""
    return all(left.tobytes() == right.tobytes() for left, right in zip(blocks(a), blocks(b)))


def _needs_copy(array: Any) -> bool:
    if isinstance(array, np.ndarray | np.generic | LazyArray):
        return False
    return not is_in_host_memory(array.sharding, array.dtype)


@functools.lru_cache(maxsize=256)
def is_in_host_memory(sharding: Any, dtype: np.dtype[Any]) -> bool:
    """Whether NumPy can read such an array where it lies."""
    device = next(iter(sharding.device_set))
    return device.platform == "cpu" and dtype.name not in _PACKED_TYPES


def _is_worth_cutting(array: Any) -> bool:
    """Whether a copy would be large. Our program takes only what lies on a device in the usual way."""
    if array.nbytes <= _MOST_COPIED_WHOLE or not _needs_copy(array):
        return False
    if max(array.shape) > np.iinfo(np.int32).max:
        return False
    (device,) = array.devices()
    return array.sharding.memory_kind == device.default_memory().kind and has_default_layout(array, device)


def _cut_on_device(array: Any) -> Iterator[np.ndarray]:
    """Yield the blocks, but stop early if the device is too busy. It may be in a collective that never ends."""
    (device,) = array.devices()
    lengths = _block_shape(array.shape)
    cut = _cutting_program(array.shape, array.dtype, device)
    patience = _PATIENCE * array.nbytes
    for box in boxes(array.shape):
        starts = sys.modules["jax"].device_put([np.int32(start) for start, _ in box], device)
        block = cut([array, *starts])
        patience -= _wait_for(block, patience)
        if not block.is_ready():
            return
        # XLA moves a block back that would reach past the end.
        wanted = [(length - (stop - start), length) for (start, stop), length in zip(box, lengths)]
        yield np.asarray(block)[_slices(wanted)]


@functools.lru_cache(maxsize=64)
def _cutting_program(shape: tuple[int, ...], dtype: np.dtype[Any], device: Any) -> Callable[[Sequence[Any]], Any]:
    """It takes an array and the start of a block on each axis, and gives that block."""
    types = {"%array": unseen.tensor_type(shape, dtype)}
    for axis in range(len(shape)):
        types[f"%start{axis}"] = "tensor<i32>"
    lengths = _block_shape(shape)
    text = _CUT.format(
        parameters=", ".join(f"{name}: {spelled}" for name, spelled in types.items()),
        names=", ".join(types),
        types=", ".join(types.values()),
        sizes=", ".join(map(str, lengths)),
        block=unseen.tensor_type(lengths, dtype),
    )
    return unseen.compile_unseen(text, device)


def _wait_for(array: Any, seconds: float) -> float:
    """Wait until it is ready, but no longer than this. Returns how long that took."""
    began = time.monotonic()
    while not array.is_ready() and time.monotonic() - began < seconds:
        time.sleep(_POLL_SECONDS)
    return time.monotonic() - began


def _slices(box: Sequence[tuple[int, int]]) -> tuple[slice, ...]:
    return tuple(slice(start, stop) for start, stop in box)
