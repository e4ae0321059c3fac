"""Shapes and shardings in a few characters. Nothing here imports JAX or reads an array's data."""

from __future__ import annotations

import functools
import re
from typing import TYPE_CHECKING, Any

from allranks.arrays.owners import ranks_of
from allranks.english import label
from allranks.trace.privacy import public_path

if TYPE_CHECKING:
    from allranks.protocol.engine import Index

_PREFIXES = {"float": "f", "bfloat": "bf", "int": "s", "uint": "u", "complex": "c"}


@functools.cache
def dtype_name(dtype: object) -> str:
    """Spell a type as XLA does, so that arrays and collectives read alike: f32, s64, pred."""
    name = str(dtype)
    if getattr(dtype, "names", None):  # the fields of records may come from a file
        return public_path(name)
    match = re.fullmatch(r"([a-z]+)(\d+)", name)
    if match and match[1] in _PREFIXES:
        return _PREFIXES[match[1]] + match[2]
    if name == "bool":
        return "pred"
    return name


def shape_of(value: Any) -> str:
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        return f"a Python {type(value).__name__}"
    return _spell_shape(value.dtype, tuple(value.shape))


@functools.lru_cache(maxsize=1024)
def _spell_shape(dtype: object, shape: tuple[int, ...]) -> str:
    return f"{dtype_name(dtype)}[{','.join(map(str, shape))}]"


def spell_bounds(bounds: Index, shape: tuple[int, ...]) -> str:
    """Spell a shard's place in an array of this shape, such as [0:2, 0:8]. It is empty for the whole."""
    if bounds == tuple((0, size) for size in shape):
        return ""
    axes = [f"{start}:{stop}" for start, stop in bounds]
    return f"[{', '.join(axes)}]"


def spell_number(number: int | float, digits: int = 6) -> str:
    """Spell a float with so many digits. An integer is given in full, since it is a count or a seed."""
    if isinstance(number, int):
        return f"{number:d}"
    return f"{number:.{digits}g}"


def without_addresses(text: str) -> str:
    """Take out the address that a default `repr` holds, which differs from rank to rank."""
    return re.sub(r" at 0x[0-9a-f]+", "", text)


def sharding_of(value: Any) -> str:
    try:
        return _spell(value.sharding)
    except AttributeError:
        return "on the host"


@functools.lru_cache(maxsize=256)
def _spell(sharding: Any) -> str:
    if len(sharding.device_set) == 1:
        return "on one device"
    where = f"over {label(ranks_of(sharding.device_set))}"
    if sharding.is_fully_addressable:
        where = "within one rank"
    if sharding.is_fully_replicated:
        return f"replicated {where}"
    if hasattr(sharding, "spec"):
        return f"sharded P({', '.join(map(repr, sharding.spec))}) {where}"
    return f"sharded {where}"
