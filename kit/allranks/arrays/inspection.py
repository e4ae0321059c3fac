"""Answer the notebook's questions about variables, in the forms of `allranks.protocol.variables`."""

from __future__ import annotations

import contextlib
import reprlib
from typing import Any

import numpy as np

from allranks.arrays.contents import IncomparableError, content_of
from allranks.arrays.digests import fingerprint
from allranks.arrays.leaves import Shell, is_array, is_jax_array, is_long_row, is_sharded, local_values, shards
from allranks.arrays.spelling import shape_of, sharding_of, spell_number, without_addresses
from allranks.protocol.variables import Layout, State, Statistics, Summary

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 60


def layout_of(leaf: Any) -> Layout:
    if not is_array(leaf):
        is_table = type(leaf).__module__.startswith("pandas") and isinstance(getattr(leaf, "shape", None), tuple)
        size = f"[{','.join(map(str, leaf.shape))}]" if is_table else ""
        return Layout(size, size, type(leaf).__name__)
    dtype, _, shape = shape_of(leaf).partition("[")
    local, sharding = leaf.shape, sharding_of(leaf)
    if is_jax_array(leaf):
        local = leaf.sharding.shard_shape(leaf.shape)
        if leaf.is_deleted():
            sharding += " (donated or deleted)"
    return Layout(f"[{shape}", f"[{','.join(map(str, local))}]", dtype, sharding)


def summarise(path: str, leaf: Any) -> Summary:
    if is_jax_array(leaf) and leaf.is_deleted():
        return Summary(None, "donated or deleted")
    is_minor = isinstance(leaf, Shell) or ("._" in path and not is_array(leaf))
    data = _numbers(leaf)
    if data is None:
        return _summarise_object(leaf, is_minor)
    shown = shape_of(leaf) if is_array(leaf) else _name(leaf)
    if is_sharded(leaf):
        own = tuple(sorted(shards(leaf)))
        return Summary(fingerprint(data), f"{shown}, own shard", _statistics(data), own, data.nbytes)
    return Summary(fingerprint(data), shown, _statistics(data), size=data.nbytes, is_minor=is_minor)


def _numbers(leaf: Any) -> np.ndarray | None:
    """None where an array of numbers would not hold all of the leaf."""
    is_numeric = is_array(leaf) or isinstance(leaf, int | float | complex)
    is_numeric |= is_long_row(leaf) and len(set(map(type, leaf))) == 1
    if not is_numeric or isinstance(leaf, np.ma.MaskedArray):
        return None
    data = local_values(leaf)
    return data if data.dtype.kind in "biufc" else None


def _summarise_object(leaf: object, is_minor: bool) -> Summary:
    try:
        content = content_of(leaf)
    except IncomparableError as error:
        return Summary(None, f"not compared: {without_addresses(str(error))}"[:80])
    if content.has_shards:
        return Summary(None, "not compared: it holds a sharded array")
    return Summary(content.digest, _name(leaf) if _is_large(leaf) else _text(leaf), is_minor=is_minor)


def _is_large(leaf: object) -> bool:
    return isinstance(leaf, Shell) or is_long_row(leaf) or hasattr(leaf, "shape")


def _name(leaf: Any) -> str:
    if isinstance(leaf, Shell):
        return leaf.kind.__name__
    if is_long_row(leaf):
        return f"{type(leaf).__name__} of {len(leaf)}"
    return f"{type(leaf).__name__} {list(leaf.shape)}" if hasattr(leaf, "shape") else type(leaf).__name__


def _text(leaf: object) -> str:
    return without_addresses(_brief.repr(leaf))


def _statistics(data: np.ndarray) -> Statistics:
    if data.dtype.kind in "iu" and data.size:  # a float cannot hold every seed
        least, most = int(data.min()), int(data.max())
        return Statistics(least, most, least if least == most else float(data.mean()), 0, 0)
    real = np.abs(data) if data.dtype.kind == "c" else data
    nans, infinities = int(np.isnan(real).sum()), int(np.isinf(real).sum())
    finite = real[np.isfinite(real)].astype(np.float64)
    if not finite.size:
        return Statistics(np.nan, np.nan, np.nan, nans, infinities)
    return Statistics(float(finite.min()), float(finite.max()), float(finite.mean()), nans, infinities)


def state_of(variable: Any) -> State:
    try:
        digest, has_shards = content_of(variable)
    except IncomparableError:
        return State(None)
    return State(digest, in_brief(variable), has_shards)


def in_brief(variable: Any) -> str:
    """A number or a length, and nothing for other values."""
    if type(variable) in (list, tuple, dict, set):
        return f"length {len(variable)}"
    if type(variable) in (bool, int, type(None)):
        return _text(variable)
    if isinstance(variable, float) or (is_array(variable) and not variable.shape):
        with contextlib.suppress(TypeError, ValueError):  # a string, or a random key
            return spell_number(local_values(variable).item())
    return ""
