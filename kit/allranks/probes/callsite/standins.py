"""Small, inert copies of the user's values.

An expression can be evaluated on them without running any of the user's code, launching anything or waiting for a
device. They keep no large object alive. Whatever they cannot answer raises an exception.
"""

from __future__ import annotations

import types
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NoReturn

import numpy as np

from allranks.arrays.leaves import is_jax_array
from allranks.arrays.spelling import shape_of
from allranks.probes import frames

_PLAIN = (type(None), bool, int, float, complex, str, range)
_COLLECTIONS = (list, tuple, set, frozenset, dict, deque, bytes)
_DEPTH = 3
_MOST_ITEMS = 32
_LONGEST_STRING = 60


class StandIn:
    """Stands for an object of which only some attributes, and perhaps the length, are known."""

    __slots__ = ("__dict__", "_length", "_text")

    def __init__(self, attributes: Mapping[str, object], length: int | None = None, text: str = "") -> None:
        vars(self).update(attributes)
        self._length, self._text = length, text

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("the length is unknown")
        return self._length

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError("the value is unknown")


def stand_in(value: Any, depth: int = _DEPTH) -> object:
    # By type, since isinstance would ask a proxy for its __class__.
    kind = type(value)
    if kind in _PLAIN or kind is StandIn:
        return value
    if kind is np.ndarray or issubclass(kind, np.generic) or (kind.__name__ == "ArrayImpl" and is_jax_array(value)):
        return _array(value)
    if base := next((base for base in _COLLECTIONS if issubclass(kind, base)), None):
        return _collection(value, base, depth)
    if kind is types.ModuleType and value.__name__ == "jax":
        return StandIn({"process_index": value.process_index, "process_count": value.process_count})
    if kind.__module__ == "mpi4py.MPI" and hasattr(kind, "Get_rank") and value:
        rank, size = value.Get_rank(), value.Get_size()
        return StandIn({"rank": rank, "size": size, "Get_rank": lambda: rank, "Get_size": lambda: size})
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return StandIn({})
    is_library = kind is types.ModuleType and not frames.is_users(attributes.get("__file__") or "<built in>")
    if not depth or is_library or issubclass(kind, type):
        return StandIn({})
    public = [(name, item) for name, item in list(attributes.items()) if not name.startswith("__")]
    return StandIn({name: stand_in(item, depth - 1) for name, item in public[: 2 * _MOST_ITEMS]})


def _array(array: Any) -> object:
    if isinstance(array, np.ndarray | np.generic):
        if array.size <= _MOST_ITEMS and not array.dtype.hasobject:
            return array.copy()
    elif array.size == 1 and not array.is_deleted() and array.is_ready():
        try:
            return np.array(array.addressable_data(0))
        except (RuntimeError, ValueError, IndexError):  # its computation failed, or it is on another rank
            pass
    attributes = {"shape": array.shape, "size": array.size, "ndim": array.ndim}
    return StandIn(attributes, array.shape[0], shape_of(array)) if array.ndim else StandIn(attributes)


def _collection(value: Any, base: Any, depth: int) -> object:
    length = base.__len__(value)
    if not depth or length > _MOST_ITEMS or base in (deque, bytes):
        return StandIn({}, length, f"length {length}")
    if base is dict:
        pairs = list(dict.items(value))
        if all(type(key) in _PLAIN for key, _ in pairs):
            return {key: stand_in(item, depth - 1) for key, item in pairs}
        return StandIn({}, length, f"length {length}")
    items = [stand_in(item, depth - 1) for item in islice(base.__iter__(value), length)]
    fields = vars(type(value)).get("_fields")
    return StandIn(dict(zip(fields, items)), length) if fields else items


def text_of(value: object) -> str:
    """A number, boolean, string, length or shape. Empty for anything else."""
    if isinstance(value, StandIn):
        return value._text
    if isinstance(value, np.ndarray | np.generic):
        return str(value.flat[0]) if value.size == 1 and value.dtype.kind in "biufcV" else shape_of(value)
    if isinstance(value, str):
        return repr(value) if len(value) <= _LONGEST_STRING else f"{value[:_LONGEST_STRING]!r}..."
    if isinstance(value, list | tuple | dict):
        return f"length {len(value)}"
    return repr(value) if value is None or isinstance(value, int | float | complex) else ""


def scalars(name: str, value: object, depth: int) -> Iterator[tuple[str, str]]:
    """The text of a stand-in and of its attributes, by path. Never that of a string."""
    if not isinstance(value, str) and text_of(value):
        yield name, text_of(value)
    elif isinstance(value, StandIn) and depth:
        for attribute, item in vars(value).items():
            yield from scalars(f"{name}.{attribute}", item, depth - 1)
