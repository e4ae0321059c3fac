"""A digest of any Python value as a whole. Equal values get the same one in every process."""

from __future__ import annotations

import copyreg
import hashlib
import math
import sys
import types
from typing import Any, NamedTuple

import numpy as np

from allranks.arrays.digests import fingerprint
from allranks.arrays.leaves import SCALARS, is_jax_array, is_sharded, own_parts, plain_array, portable_type
from allranks.arrays.spelling import without_addresses


class IncomparableError(Exception):
    """Says which part of a value cannot be read."""


class Content(NamedTuple):
    digest: str
    has_shards: bool  # it holds a sharded array, of which only the shape counts


def content_of(value: object, *, most_bytes: float = math.inf) -> Content:
    """Digest a value. Raises `IncomparableError` if it cannot be taken apart, or its arrays exceed `most_bytes`."""
    reader = Reader(most_bytes)
    try:
        return Content(reader.digest(value), reader.has_shards)
    except IncomparableError:
        raise
    except Exception as error:  # taking a value apart runs its own code
        raise IncomparableError(str(error).partition("\n")[0] or type(error).__name__) from None


class Reader:
    """Takes values apart as pickle does. Pickle's own bytes depend on the order of sets and on what is shared."""

    def __init__(self, most_bytes: float = math.inf) -> None:
        self.has_shards = False
        self._bytes_left = most_bytes
        self._known: dict[int, tuple[object, str]] = {}  # holds each value, so that its id is not used again

    def digest(self, value: object) -> str:
        if type(value) in SCALARS:
            return _hash(repr(value))
        if id(value) not in self._known:
            self._known[id(value)] = value, "itself"
            self._known[id(value)] = value, _hash(repr((type(value).__qualname__, self.describe(value))))
        return self._known[id(value)][1]

    def describe(self, value: Any) -> object:
        kind = type(value)
        if kind is np.ndarray or is_jax_array(value):
            return self.array(value)
        if kind in (list, tuple):
            if SCALARS.issuperset(map(type, value)):
                return value
            return list(map(self.digest, value))
        if isinstance(value, set | frozenset):
            return sorted(map(self.digest, value))
        if kind in (dict, types.MappingProxyType):
            return sorted(map(self.digest, value.items()))
        if isinstance(value, type | types.ModuleType):
            return getattr(value, "__module__", ""), value.__name__
        if _is_placement(value):
            return without_addresses(repr(value))
        return self.digest(_parts(value))

    def array(self, array: Any) -> object:
        if is_sharded(array):
            self.has_shards = True
            return array.shape, str(array.dtype)
        self._bytes_left -= array.size * array.dtype.itemsize
        if self._bytes_left < 0:
            raise IncomparableError("it is too large")
        if portable_type(plain_array(array).dtype).kind in "biufcSUmM":
            return [fingerprint(part) for part in own_parts(array).values()]
        # The bytes of a record include its padding, and those of an object are its address.
        return array.shape, str(array.dtype), self.digest(array.tolist())


def _parts(value: Any) -> object:
    if isinstance(value, types.FunctionType):
        cells = value.__closure__ or ()
        closure = [cell.cell_contents for cell in cells]
        return value.__qualname__, value.__code__, value.__defaults__, value.__kwdefaults__, closure
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_consts, value.co_names
    if pandas := sys.modules.get("pandas"):  # equal tables may keep their columns in different blocks
        if isinstance(value, pandas.DataFrame):
            return value.columns, value.index, [column for _, column in value.items()]
        if isinstance(value, pandas.Series):
            return value.name, str(value.dtype), value.to_numpy(), value.index
        if isinstance(value, pandas.Index):
            return value.name, str(value.dtype), value.to_numpy(), value.names[:]
    return _as_pickle_sees_it(value)


def _as_pickle_sees_it(value: object) -> object:
    reduce = copyreg.dispatch_table.get(type(value))
    reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return reduced
    maker, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    return maker, arguments, state, list(items or ()), dict(pairs or ())


def _is_placement(value: object) -> bool:
    """Whether it is a device, a sharding or a mesh. These cannot be pickled, but their `repr` says all."""
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Device | jax.sharding.Sharding | jax.sharding.Mesh)


def _hash(text: str) -> str:
    return hashlib.sha1(text.encode(errors="surrogatepass")).hexdigest()[:16]
