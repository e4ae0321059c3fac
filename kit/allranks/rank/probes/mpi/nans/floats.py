"""Find the floats in a message: in the part of a buffer that a call names, or in an object that is pickled."""

from __future__ import annotations

import array
import cmath
import os
import pickle
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI
from mpi4py.util import dtlib
from numpy.lib.recfunctions import repack_fields

from allranks.arrays.leaves import portable

_MOST_SUMMED = 32  # for so few elements, Python is faster than NumPy
_MOST_GLANCED_AT = 4096  # of a larger buffer, only a small part may be sent


class Tally(NamedTuple):
    """What some floats hold."""

    size: int = 0
    nans: int = 0
    first: int = 0  # the position of the first NaN
    has_infinity: bool = False


class Block(NamedTuple):
    """What a buffer holds for one peer."""

    buffer: np.ndarray
    offset: int  # in bytes
    length: int  # in elements of the datatype
    datatype: MPI.Datatype


def tally(arrays: Iterable[np.ndarray]) -> Tally:
    """Count the floats in some arrays, and the NaNs among them."""
    size, nans, first, has_infinity = 0, 0, 0, False
    for floats in _float_fields(arrays):
        if not np.isfinite(floats).all():
            is_nan = np.isnan(floats)
            if not nans:
                first = size + int(is_nan.argmax())
            nans += int(is_nan.sum())
            has_infinity |= bool(np.isinf(floats).any())
        size += floats.size
    return Tally(size, nans, first, has_infinity)


def _float_fields(arrays: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    for each in map(portable, arrays):
        if each.dtype.names:
            yield from _float_fields(each[name] for name in each.dtype.names)
        elif each.dtype.kind in "fc":
            yield each


# A glance, which says no if in doubt


def is_finite_object(value: Any) -> bool:
    """Whether it is None, a finite number, or a small array of such."""
    kind = type(value)
    if kind is np.ndarray:
        return _is_finite_array(value)
    if kind is float or kind is np.float64:
        return cmath.isfinite(value)
    return kind is int or kind is bool or value is None


def is_finite_buffer(message: Any) -> bool:
    """Whether it is a small array of finite numbers, or a list that gives such an array its own datatype or none."""
    if type(message) is np.ndarray:
        return _is_finite_array(message)
    if type(message) not in (list, tuple) or not message or type(message[0]) is not np.ndarray:
        return False
    buffer, last = message[0], message[-1]
    if isinstance(last, MPI.Datatype):
        return bool(last) and last.typechar == buffer.dtype.char and _is_finite_array(buffer)
    return type(last) is int and _is_finite_array(buffer)


def _is_finite_array(values: np.ndarray) -> bool:
    code = values.dtype.char
    if code not in "fdFD":
        return code in "?bBhHiIlLqQ"
    if values.size <= _MOST_SUMMED:
        return cmath.isfinite(sum(values.ravel().tolist()))
    return values.size <= _MOST_GLANCED_AT and bool(np.isfinite(values).all())


# Buffers


def as_array(buffer: Any) -> np.ndarray:
    """View a buffer as one row. Raises for a buffer on a GPU, and for one with gaps, which mpi4py refuses."""
    if not isinstance(buffer, np.ndarray):
        try:
            buffer = memoryview(buffer)
        except TypeError:
            buffer = np.from_dlpack(buffer)
    whole = np.asarray(buffer)
    if not whole.flags.forc:
        raise ValueError("the buffer is not contiguous")
    return whole.ravel(order="A")


def read(block: Block) -> np.ndarray:
    """The elements that MPI takes from the buffer, without the gaps of a derived type."""
    buffer, offset, length, datatype = block
    memory = buffer.view(np.uint8)[offset : offset + length * datatype.extent]
    if not datatype.is_predefined:
        packed = np.empty(datatype.Pack_size(length, MPI.COMM_SELF), np.uint8)
        end = datatype.Pack(memory, packed, 0, MPI.COMM_SELF)
        return packed[:end].view(_packed_type(datatype))
    if datatype == MPI.BYTE:
        has_whole_items = offset % buffer.itemsize == len(memory) % buffer.itemsize == 0
        if has_whole_items:
            return memory.view(buffer.dtype)
    return memory.view(dtlib.to_numpy_dtype(datatype))


def _packed_type(datatype: MPI.Datatype) -> np.dtype[Any]:
    if datatype.is_predefined:
        dtype: np.dtype[Any] = repack_fields(dtlib.to_numpy_dtype(datatype))
        return dtype
    base, combiner, contents = datatype.decode()
    parts = contents.get("datatypes") or [base]
    try:
        if combiner != "STRUCT":
            return _packed_type(parts[0])
        fields = []
        for index, (part, length) in enumerate(zip(parts, contents["blocklengths"])):
            element = _packed_type(part)
            fields.append((str(index), element, (length * part.size // element.itemsize,)))
        return np.dtype(fields)
    finally:
        for part in parts:
            part.free()


# Objects


class _Collector(pickle.Pickler):
    """Collects the floats of an object. Pickle knows best which parts travel, and asks `persistent_id` about each."""

    def __init__(self, sink: Any) -> None:
        super().__init__(sink, protocol=pickle.HIGHEST_PROTOCOL)
        self.numbers: list[complex] = []
        self.arrays: list[np.ndarray] = []

    def persistent_id(self, part: Any) -> int | None:
        if isinstance(part, float | complex):
            self.numbers.append(part)
        elif isinstance(part, np.ma.MaskedArray):
            self.arrays.append(part.compressed())
        elif isinstance(part, np.ndarray | np.generic | array.array) and not np.asarray(part).dtype.hasobject:
            self.arrays.append(np.asarray(part))
        elif not isinstance(part, str | bytes | type | types.FunctionType):
            return None  # look inside
        return 0


def arrays_in(value: object) -> list[np.ndarray]:
    """The numbers that would travel with an object when it is pickled."""
    with open(os.devnull, "wb") as sink:
        collector = _Collector(sink)
        collector.dump(value)
    return [np.array(collector.numbers), *collector.arrays]
