"""Answer the notebook's questions about variables, in the forms of `allranks.protocol.variables`."""

from __future__ import annotations

import contextlib
import itertools
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from allranks.arrays.blocks import by_kind
from allranks.arrays.contents import IncomparableError, content_of
from allranks.arrays.digests import fingerprints
from allranks.arrays.leaves import (
    Shell,
    is_array,
    is_jax_array,
    is_long_row,
    is_sharded,
    local_values,
    own_parts,
    portable_type,
)
from allranks.arrays.spelling import shape_of, sharding_of, spell_number, without_addresses
from allranks.arrays.statistics import Tally, statistics_of, tallies_of
from allranks.protocol.engine import Index
from allranks.protocol.variables import LeafLayout, Summary, VariableState

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 60


def layout_of(leaf: Any) -> LeafLayout:
    """Describe a leaf for `%ranks shapes`."""
    if not is_array(leaf):
        size = ""
        if type(leaf).__module__.startswith("pandas") and isinstance(getattr(leaf, "shape", None), tuple):
            size = f"[{','.join(map(str, leaf.shape))}]"
        return LeafLayout(size, size, type(leaf).__name__)
    dtype, _, shape = shape_of(leaf).partition("[")
    local, sharding = leaf.shape, sharding_of(leaf)
    if is_jax_array(leaf):
        local = leaf.sharding.shard_shape(leaf.shape)
        if leaf.is_deleted():
            sharding += " (donated or deleted)"
    return LeafLayout(f"[{shape}", f"[{','.join(map(str, local))}]", dtype, sharding)


class _Part(NamedTuple):
    """What was read of a shard, or of a whole array."""

    bounds: Index
    size: int  # in bytes, once it is portable
    digest: str
    tallies: Sequence[Tally]


def summaries(leaves: Mapping[str, Any]) -> dict[str, Summary]:
    """Describe leaves by their paths, for `%ranks compare`."""
    shards = {path: _shards_of_numbers(leaf) for path, leaf in leaves.items()}
    arrays: list[Any] = []
    for own in shards.values():
        arrays += own.values()
    digests, tallies = iter(by_kind(fingerprints, arrays)), iter(by_kind(tallies_of, arrays))

    found = {}
    for path, leaf in leaves.items():
        parts = []
        for bounds, array in shards[path].items():
            size = array.size * portable_type(array.dtype).itemsize
            parts.append(_Part(bounds, size, next(digests), next(tallies)))
        is_minor = isinstance(leaf, Shell) or ("._" in path and not is_array(leaf))
        if parts:
            found[path] = _summarise_numbers(leaf, parts, is_minor)
        else:
            found[path] = _summarise_object(leaf, is_minor)
    return found


def _shards_of_numbers(leaf: Any) -> dict[Index, Any]:
    """The leaf as arrays of numbers, or nothing where those would not hold all of it."""
    if not _fits_an_array(leaf):
        return {}
    shards = own_parts(leaf)
    return {bounds: array for bounds, array in shards.items() if portable_type(array.dtype).kind in "biufc"}


def _fits_an_array(leaf: Any) -> bool:
    if is_jax_array(leaf):
        return not leaf.is_deleted()
    if isinstance(leaf, np.ma.MaskedArray):
        return False
    if is_long_row(leaf):
        return len(set(map(type, leaf))) == 1
    return isinstance(leaf, np.ndarray | np.generic | int | float | complex)


def _summarise_numbers(leaf: Any, parts: Sequence[_Part], is_minor: bool) -> Summary:
    digest = " ".join(part.digest for part in parts)
    statistics = statistics_of(itertools.chain.from_iterable(part.tallies for part in parts))
    size = sum(part.size for part in parts)
    shown = shape_of(leaf) if is_array(leaf) else _name(leaf)
    if is_sharded(leaf):
        own = tuple(sorted(part.bounds for part in parts))
        return Summary(digest, f"{shown}, own shard", statistics, own, size)
    return Summary(digest, shown, statistics, size=size, is_minor=is_minor)


def _summarise_object(leaf: Any, is_minor: bool) -> Summary:
    if is_jax_array(leaf) and leaf.is_deleted():
        return Summary(None, "donated or deleted")
    try:
        content = content_of(leaf)
    except IncomparableError as error:
        return Summary(None, f"not compared: {without_addresses(str(error))}"[:80])
    if content.has_shards:
        return Summary(None, "not compared: it holds a sharded array")
    if _is_large(leaf):
        return Summary(content.digest, _name(leaf), is_minor=is_minor)
    return Summary(content.digest, _text(leaf), is_minor=is_minor)


def _is_large(leaf: object) -> bool:
    return isinstance(leaf, Shell) or is_long_row(leaf) or hasattr(leaf, "shape")


def _name(leaf: Any) -> str:
    if isinstance(leaf, Shell):
        return leaf.kind.__name__
    if is_long_row(leaf):
        return f"{type(leaf).__name__} of {len(leaf)}"
    if hasattr(leaf, "shape"):
        return f"{type(leaf).__name__} {list(leaf.shape)}"
    return type(leaf).__name__


def _text(leaf: object) -> str:
    return without_addresses(_brief.repr(leaf))


def state_of(variable: Any) -> VariableState:
    """Describe a variable for `%ranks sync`."""
    try:
        digest, has_shards = content_of(variable)
    except IncomparableError:
        return VariableState(None)
    return VariableState(digest, in_brief(variable), has_shards)


def in_brief(variable: Any) -> str:
    """A number or a length, and nothing for other values."""
    if type(variable) in (list, tuple, dict, set):
        return f"length {len(variable)}"
    if type(variable) in (bool, int, type(None)):
        return _text(variable)
    is_scalar_array = is_array(variable) and not variable.shape
    if is_scalar_array or isinstance(variable, float):
        with contextlib.suppress(TypeError, ValueError):  # a string, or a random key
            return spell_number(local_values(variable).item())
    return ""
