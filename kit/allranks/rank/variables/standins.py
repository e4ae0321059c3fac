"""Small, inert copies of the user's values.

An expression can be evaluated on them without running any of the user's code, launching anything or waiting for a
device. They keep no large object alive. Whatever they cannot answer raises an exception.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
import time
import types
from collections import deque
from collections.abc import Container, Iterator, Mapping
from functools import partialmethod
from typing import Any, NoReturn

import numpy as np

from allranks.arrays.leaves import is_jax_array
from allranks.arrays.spelling import shape_of
from allranks.rank.probes import frames
from allranks.trace import privacy
from allranks.verbose import tolerate

_COLLECTIONS = (list, tuple, set, frozenset, dict, deque)
_DEPTH = 3
_MOST_ITEMS = 32
_LONGEST_KEPT = 1000  # characters of a string, or bits of an integer
_LONGEST_SHAPE = 8
_BEGAN = time.monotonic()
_LEAST_CLOCK_SECONDS = 10_000


class StandIn:
    """Stands for an object of which only some attributes, and perhaps the length, are known."""

    __slots__ = ("__dict__", "known_length_", "known_text_")

    def __init__(self, attributes: Mapping[str, object], length: int | None = None, text: str = "") -> None:
        vars(self).update(attributes)
        self.known_length_, self.known_text_ = length, text

    def __len__(self) -> int:
        if self.known_length_ is None:
            raise TypeError("the length is unknown")
        return self.known_length_

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError("the value is unknown")


class _Communicator:
    """Asks MPI only when a condition does, and never after MPI_Finalize, when that would abort the process."""

    def __init__(self, comm: Any) -> None:
        self._comm = comm

    def _ask(self, getter: str) -> int:
        mpi = sys.modules["mpi4py.MPI"]
        is_running = mpi.Is_initialized() and not mpi.Is_finalized()
        if not is_running or not self._comm:
            raise ValueError("the communicator is gone")
        return int(getattr(self._comm, getter)())

    Get_rank, Get_size = partialmethod(_ask, "Get_rank"), partialmethod(_ask, "Get_size")
    rank, size = property(lambda self: self.Get_rank()), property(lambda self: self.Get_size())


# The types whose values need no copy. By id, since a class may define ==.
_KEPT = {id(kind) for kind in (type(None), bool, float, complex, range, StandIn, _Communicator)}


def stand_in(value: object, depth: int = _DEPTH) -> object:
    """An inert copy of any value, which follows its items and attributes to this depth."""
    with tolerate("copy a variable", Exception):  # one odd value must not cost the others
        return _copy(value, depth)
    return StandIn({})


def _copy(value: Any, depth: int) -> object:
    # By type, since isinstance would ask a proxy for its __class__.
    kind = type(value)
    if id(kind) in _KEPT:
        return value
    if kind is int:
        if value.bit_length() > _LONGEST_KEPT:
            return StandIn({})
        return value
    if kind is str or kind is bytes:
        if len(value) > _LONGEST_KEPT:
            return StandIn({}, len(value), privacy.describe(value))
        return value
    if kind is tuple and _is_shape(value):  # at any depth, or ranks that were copied at different ones would differ
        return value
    if _is_array(value):
        return _array(value)
    for base in _COLLECTIONS:
        if issubclass(kind, base) and _keeps_length(kind, base):
            return _collection(value, base, depth)
    if kind is types.ModuleType and value.__name__ == "jax":
        return StandIn({"process_index": value.process_index, "process_count": value.process_count})
    if kind.__module__ == "mpi4py.MPI" and hasattr(kind, "Get_rank"):
        return _Communicator(value)
    return _object(value, depth)


def _keeps_length(kind: Any, base: Any) -> bool:
    """Whether a subclass of a collection has the length and the truth of a plain one."""
    return kind.__len__ is base.__len__ and not hasattr(kind, "__bool__")


def _is_array(value: object) -> bool:
    kind = type(value)
    if kind.__name__ == "ArrayImpl":
        return is_jax_array(value)
    return kind is np.ndarray or issubclass(kind, np.generic)


def _object(value: object, depth: int) -> StandIn:
    if not depth or issubclass(type(value), type):
        return StandIn({})
    getter = inspect.getattr_static(value, "__dict__", None)
    if not isinstance(getter, types.GetSetDescriptorType | types.MemberDescriptorType):
        return StandIn({})
    attributes = getter.__get__(value)
    if type(value) is types.ModuleType:
        file = attributes.get("__file__")
        if not file or not frames.is_users(file):
            return StandIn({})
    copies: dict[str, object] = {}
    for name, item in list(attributes.items()):
        if len(copies) == 2 * _MOST_ITEMS:
            break
        if not name.startswith("__"):
            copies[name] = stand_in(item, depth - 1)
    return StandIn(copies)


def _array(array: Any) -> object:
    if isinstance(array, np.ndarray | np.generic):
        # Records and texts may hold anything. JAX's own small floats have the kind of records.
        is_number = array.dtype.kind in "biufc" or array.dtype.type.__module__.startswith("ml_dtypes")
        if array.size <= _MOST_ITEMS and is_number:
            return array.copy()
    elif array.size == 1 and not array.is_deleted() and array.is_ready():
        with contextlib.suppress(RuntimeError, ValueError, IndexError):  # it failed, or is on another rank
            return np.array(array.addressable_data(0))
    if not array.ndim:
        return StandIn({})
    attributes = {"shape": array.shape, "size": array.size, "ndim": array.ndim}
    return StandIn(attributes, array.shape[0], shape_of(array))


def _collection(value: Any, base: Any, depth: int) -> object:
    length = base.__len__(value)
    only_its_length = StandIn({}, length, f"length {length}")
    if not depth or length > _MOST_ITEMS or base is deque:
        return only_its_length
    items = [stand_in(item, depth - 1) for item in base.__iter__(value)]
    if fields := vars(type(value)).get("_fields"):  # a named tuple
        return StandIn(dict(zip(fields, items)), length)
    if base in (list, tuple):
        return base(items)
    if not all(isinstance(key, str | int) for key in items):
        return only_its_length
    if base is dict:
        return {key: stand_in(item, depth - 1) for key, item in zip(items, dict.values(value))}
    return base(items)


def _is_shape(items: tuple[object, ...]) -> bool:
    if len(items) > _LONGEST_SHAPE:
        return False
    return all(type(item) is int and item.bit_length() <= _LONGEST_KEPT for item in items)


def text_of(value: object, literals: Container[object] = ()) -> str:
    """A number, boolean, length, shape or description of a text. Empty for anything else.

    A text is quoted only if it is among the `literals`, which the reader sees anyway.
    """
    if isinstance(value, StandIn):
        return value.known_text_
    if isinstance(value, np.ndarray | np.generic):
        if value.size == 1:
            return str(value.flat[0])
        return shape_of(value)
    if isinstance(value, str | bytes):
        if value in literals:
            return repr(value)
        return privacy.marked(value)
    if isinstance(value, tuple) and _is_shape(value):
        return repr(value)
    if isinstance(value, list | tuple | dict | set | frozenset):
        return f"length {len(value)}"
    if isinstance(value, int | float | complex | None):
        return repr(value)
    return ""


def scalars(name: str, value: object, depth: int) -> Iterator[tuple[str, str]]:
    """The text of a stand-in and of its attributes, by path. Not of strings and clock readings, which often differ."""
    if isinstance(value, str) or _is_clock_reading(value):
        return
    if text_of(value):
        yield name, text_of(value)
    elif isinstance(value, StandIn) and depth:
        for attribute, item in vars(value).items():
            if privacy.is_name(attribute):
                yield from scalars(f"{name}.{attribute}", item, depth - 1)


def _is_clock_reading(value: object) -> bool:
    """Whether one of Python's clocks has shown this, in seconds or nanoseconds, since the rank began."""
    if type(value) is int:
        seconds = value / 1e9
    elif type(value) is float and not value.is_integer():
        seconds = value
    else:
        return False
    age = time.monotonic() - _BEGAN
    # Soon after the machine's start, the monotonic clock shows numbers as small as any program's.
    clocks = time.time(), time.monotonic()
    return any(max(now - age, _LEAST_CLOCK_SECONDS) <= seconds <= now for now in clocks)
