"""Small, inert copies of the user's values.

An expression can be evaluated on them without running any of the user's code, launching anything or waiting for a
device. They keep no large object alive. Whatever they cannot answer raises an exception.

NumPy is used only once the program has imported it. Until then no value can be an array.
"""

from __future__ import annotations

import contextlib
import inspect
import math
import sys
import time
import types
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping
from functools import partial, partialmethod
from typing import Any, NamedTuple, NoReturn

from allranks.arrays.spelling import shape_of
from allranks.rank.probes import frames
from allranks.rank.probes.jax.private import backends, buffers
from allranks.trace import privacy
from allranks.verbose import tolerate

_PLAIN = {id(kind) for kind in (type(None), bool, float, complex, range)}  # by id, since a class may define ==
_COLLECTIONS = (list, tuple, set, frozenset, dict, deque)
_DEPTH = 3
_MOST_ITEMS = 32
_MOST_ATTRIBUTES = 64
_LONGEST_KEPT = 1000  # characters of a string, or bits of an integer
_LONGEST_SHAPE = 8
_BEGAN = time.monotonic()
_LEAST_CLOCK_SECONDS = 10_000
_MOST_CLASSES = 1024

_Copier = Callable[[Any, int], object]  # takes a value and a depth


class _Class(NamedTuple):
    """How to treat the instances of a class. Finding that out takes longer than a copy."""

    kind: type
    copy: _Copier
    storage: Any  # the descriptor that gives an instance's `__dict__`, or None


_classes: dict[int, _Class] = {}  # by id, which must not be reused


class StandIn:
    """Stands for an object of which only some attributes, and perhaps the length, are known."""

    __slots__ = ("__dict__", "known_length_", "known_text_")

    def __init__(self, attributes: Mapping[str, object], length: int | None = None, text: str = "") -> None:
        self.__dict__ = dict(attributes)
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
        if not (is_running and self._comm):
            raise ValueError("the communicator is gone")
        return int(getattr(self._comm, getter)())

    Get_rank = partialmethod(_ask, "Get_rank")
    Get_size = partialmethod(_ask, "Get_size")
    rank = property(lambda self: self.Get_rank())
    size = property(lambda self: self.Get_size())


def stand_in(value: object, depth: int = _DEPTH) -> object:
    """Return a copy of a small value, or else a `StandIn`. `depth` is how many levels of its parts are copied."""
    try:
        return _class_of(value).copy(value, depth)
    except Exception:
        with tolerate("copy a variable", Exception):  # one odd value must not cost the others
            raise
    return StandIn({})


def of_length(length: int) -> StandIn:
    """Return the stand-in for a collection whose items are unknown."""
    return StandIn({}, length, f"length {length}")


def has_attributes(value: object) -> bool:
    """Whether `attributes_of` looks into an object. It does not into classes and libraries' modules."""
    if type(value) is types.ModuleType:
        return frames.is_users(vars(value).get("__file__") or "<built in>")
    return _class_of(value).storage is not None


def attributes_of(value: object) -> Mapping[str, object]:
    """Return what an object stores, without running any code of its class."""
    if not has_attributes(value):
        return {}
    attributes = _class_of(value).storage.__get__(value) or {}
    return {name: item for name, item in list(attributes.items()) if not name.startswith("__")}


def _class_of(value: object) -> _Class:
    kind = type(value)  # isinstance would ask a proxy for its __class__
    known = _classes.get(id(kind))
    if known is None:
        if len(_classes) >= _MOST_CLASSES:
            _classes.clear()
        known = _classes[id(kind)] = _Class(kind, _copier_for(value), _storage_of(value))
    return known


def _storage_of(value: object) -> Any:
    if issubclass(type(value), type):
        return None
    storage = inspect.getattr_static(value, "__dict__", None)
    if isinstance(storage, types.GetSetDescriptorType | types.MemberDescriptorType):
        return storage
    return None


def _copier_for(value: object) -> _Copier:
    kind = type(value)
    if id(kind) in _PLAIN or kind is StandIn or kind is _Communicator:
        return lambda value, depth: value
    if kind is int:
        return _integer
    if kind is str or kind is bytes:
        return _text
    if kind is tuple:
        return _tuple
    if _is_numpy(value):
        return _numpy_array
    if buffers.is_concrete_array_type(kind):
        return _jax_array
    if buffers.is_jit_options_type(kind):  # dozens of values, in each function that holds a jitted one
        return lambda value, depth: StandIn({})
    if base := _collection_type(kind):
        return partial(_collection, base)
    if kind is types.ModuleType:
        return _module
    if kind.__module__ == "mpi4py.MPI" and hasattr(kind, "Get_rank"):
        return lambda comm, depth: _Communicator(comm)
    return _object


def _integer(value: int, depth: int) -> object:
    if value.bit_length() > _LONGEST_KEPT:
        return StandIn({})
    return value


def _text(value: str | bytes, depth: int) -> object:
    if len(value) > _LONGEST_KEPT:
        return StandIn({}, len(value), privacy.describe(value))
    return value


def _object(value: object, depth: int) -> StandIn:
    if not depth or not has_attributes(value):
        return StandIn({})
    attributes = list(attributes_of(value).items())[:_MOST_ATTRIBUTES]
    return StandIn({name: stand_in(item, depth - 1) for name, item in attributes})


def _module(module: Any, depth: int) -> StandIn:
    if module.__name__ != "jax":
        return _object(module, depth)
    if not backends.backend_is_up():  # these functions would start it
        return StandIn({})
    return StandIn({"process_index": module.process_index, "process_count": module.process_count})


# Arrays


def _is_numpy(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    if not hasattr(numpy, "generic"):  # it may be halfway through its import
        return False
    return type(value) is numpy.ndarray or issubclass(type(value), numpy.generic)  # type: ignore[union-attr]


def _numpy_array(array: Any, depth: int) -> object:
    if array.size <= _MOST_ITEMS and _holds_numbers(array.dtype):
        return array.copy()
    return _shape_only(array)


def _holds_numbers(dtype: Any) -> bool:
    """Records and texts may hold anything. JAX's own small floats have the kind of records."""
    return bool(dtype.kind in "biufc" or dtype.type.__module__.startswith("ml_dtypes"))


def _jax_array(array: Any, depth: int) -> object:
    is_readable = array.size == 1 and not array.is_deleted() and array.is_ready()
    if is_readable:
        allowed = sys.modules["jax"].transfer_guard_device_to_host("allow")  # whatever the program has set
        with allowed, contextlib.suppress(RuntimeError, ValueError, IndexError):  # it failed, or is on another rank
            return sys.modules["numpy"].array(array.addressable_data(0))
    return _shape_only(array)


def _shape_only(array: Any) -> StandIn:
    shape = array.shape
    if not shape:
        return StandIn({})
    return StandIn({"shape": shape, "size": math.prod(shape), "ndim": len(shape)}, shape[0], shape_of(array))


# Collections


def _collection_type(kind: Any) -> Any:
    """Return the built-in collection as which a value behaves, if there is one."""
    for base in _COLLECTIONS:
        if issubclass(kind, base) and kind.__len__ is base.__len__ and not hasattr(kind, "__bool__"):
            return base
    return None


def _tuple(value: tuple[object, ...], depth: int) -> object:
    if _is_shape(value):  # at any depth, or ranks that were copied at different ones would differ
        return value
    return _collection(tuple, value, depth)


def _collection(base: Any, value: Any, depth: int) -> object:
    length = base.__len__(value)
    if not depth or length > _MOST_ITEMS or base is deque:
        return of_length(length)
    items = [stand_in(item, depth - 1) for item in base.__iter__(value)]
    if fields := vars(type(value)).get("_fields"):  # a named tuple
        return StandIn(dict(zip(fields, items)), length)
    if base in (list, tuple):
        return base(items)
    if not all(isinstance(key, str | int) for key in items):
        return of_length(length)
    if base is dict:
        return {key: stand_in(item, depth - 1) for key, item in zip(items, dict.values(value))}
    return base(items)


def _is_shape(items: tuple[object, ...]) -> bool:
    if len(items) > _LONGEST_SHAPE:
        return False
    return all(type(item) is int and item.bit_length() <= _LONGEST_KEPT for item in items)


# Putting them into words


def text_of(value: Any, literals: Container[object] = ()) -> str:
    """Return a number, boolean, length, shape or description of a text. Empty for anything else.

    A text is quoted only if it is among the `literals`, which the reader sees anyway.
    """
    if isinstance(value, StandIn):
        return value.known_text_
    if _is_numpy(value):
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
    """Yield the text of a stand-in and of its attributes, by path. Not of strings and clocks, which often differ."""
    if isinstance(value, str) or _is_clock_reading(value):
        return
    if text := text_of(value):
        yield name, text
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
    clocks = time.time(), time.monotonic()
    # Soon after the machine's start, the monotonic clock shows numbers as small as any program's.
    return any(max(now - age, _LEAST_CLOCK_SECONDS) <= seconds <= now for now in clocks)
