"""The numbers in the data of a reduction or a broadcast, and their sketches. Text is passed over."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from allranks.arrays import projections
from allranks.arrays.blocks import BLOCK
from allranks.arrays.leaves import is_array, portable_type
from allranks.rank.probes.mpi.nans.outgoing import read_whole
from allranks.trace import sketches

_MOST_ARRAYS = 64  # of one object
_MOST_NAMED_KEYS = 16  # a larger dict of numbers is data, and counts as one array
_DEEPEST = 4
_NUMBERS = (float, int, complex, np.number, np.bool_)

Arrays = list[tuple[str, np.ndarray]]  # each after its path within an object, such as ['mass']


class SketchedValue(NamedTuple):
    path: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    row: np.ndarray


def in_buffer(message: Any) -> Arrays:
    """What MPI takes from a buffer, which may come with a count and a datatype. These are views where they can be."""
    if type(message) is np.ndarray:
        return _in_array("", message)
    return _in_array("", read_whole(message))


def in_object(value: object, path: str = "", depth: int = 0) -> Arrays:
    """The numbers and arrays in an object that is pickled, through tuples, lists and dicts."""
    if isinstance(value, _NUMBERS) or is_array(value):
        return _in_array(path, np.asarray(value))
    if isinstance(value, Mapping):
        keys = sorted(value, key=repr)  # their order depends on which rank had each first
        parts, is_one_array = [value[key] for key in keys], len(keys) > _MOST_NAMED_KEYS
    elif isinstance(value, list | tuple):
        keys, parts, is_one_array = list(range(len(value))), list(value), isinstance(value, list)
    else:
        return []
    if is_one_array and all(isinstance(part, _NUMBERS) for part in parts):
        return _in_array(path, np.array(parts))
    found: Arrays = []
    if depth < _DEEPEST:
        for key, part in zip(keys[:_MOST_ARRAYS], parts):
            found += in_object(part, f"{path}[{key!r}]", depth + 1)
    return found[:_MOST_ARRAYS]


def _in_array(path: str, array: np.ndarray) -> Arrays:
    if array.dtype.kind in "fiubc":
        return [(path, array)]
    if array.dtype.names:  # such as the pairs of MAXLOC
        found = []
        for name in array.dtype.names:
            found += _in_array(f"{path}[{name!r}]", array[name])
        return found
    if portable_type(array.dtype).kind == "f":
        return [(path, array)]
    return []


def may_be_text(dtype: np.dtype[Any]) -> bool:
    """Whether a broadcast of this type may hold a string, of which a sketch would give away a short one."""
    return dtype.kind in "iu" and dtype.itemsize == 1


def sketched(arrays: Arrays) -> list[SketchedValue]:
    return [SketchedValue(path, array.dtype, array.shape, _row(array)) for path, array in arrays]


def _row(array: np.ndarray) -> np.ndarray:
    """Most reductions are of one number, and a sketch is linear."""
    if array.size != 1 or array.dtype.kind == "c":
        return _row_of_elements(array)
    number = float(array.item())
    if not abs(number) < projections.LARGEST[8]:
        return _row_of_elements(array)
    row: np.ndarray = _ROW_OF_ONE * number
    row[sketches.SQUARES], row[sketches.SHARE] = number * number, 1
    return row


def _row_of_elements(array: np.ndarray) -> np.ndarray:
    """In double precision, so that counts stay exact."""
    row, wide = np.zeros(sketches.ROW), np.complex128 if array.dtype.kind == "c" else np.float64
    elements = array.reshape(-1)
    with np.errstate(all="ignore"):
        for start in range(0, elements.size, BLOCK):
            projections.add_sketch(row, elements[start : start + BLOCK].astype(wide, copy=False), (start,))
    row[sketches.SHARE] = 1
    return row


_ROW_OF_ONE = _row_of_elements(np.ones(1))
