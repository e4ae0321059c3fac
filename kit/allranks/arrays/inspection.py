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
from allranks.protocol.variables import LeafLayout, Statistics, Summary, VariableState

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


def summarise(path: str, leaf: Any) -> Summary:
    """Describe a leaf for `%ranks compare`."""
    if is_jax_array(leaf) and leaf.is_deleted():
        return Summary(None, "donated or deleted")
    is_private = "._" in path and not is_array(leaf)
    is_minor = is_private or isinstance(leaf, Shell)
    data = _numbers(leaf)
    if data is None:
        return _summarise_object(leaf, is_minor)
    shown = shape_of(leaf) if is_array(leaf) else _name(leaf)
    if is_sharded(leaf):
        own = tuple(sorted(shards(leaf)))
        return Summary(fingerprint(data), f"{shown}, own shard", _statistics(data), own, data.nbytes)
    return Summary(fingerprint(data), shown, _statistics(data), size=data.nbytes, is_minor=is_minor)


def _numbers(leaf: Any) -> np.ndarray | None:
    """The leaf as an array of numbers, or None where that would not hold all of it."""
    if not _fits_an_array(leaf):
        return None
    data = local_values(leaf)
    if data.dtype.kind not in "biufc":
        return None
    return data


def _fits_an_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ma.MaskedArray):
        return False
    if is_long_row(leaf):
        return len(set(map(type, leaf))) == 1
    return is_array(leaf) or isinstance(leaf, int | float | complex)


def _summarise_object(leaf: object, is_minor: bool) -> Summary:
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


def _statistics(data: np.ndarray) -> Statistics:
    if data.dtype.kind in "iu" and data.size:  # a float cannot hold every seed
        least, most = int(data.min()), int(data.max())
        mean = least if least == most else float(data.mean())
        return Statistics(least, most, mean, nans=0, infinities=0)
    if data.dtype.kind == "c":
        data = np.abs(data)
    nans, infinities = int(np.isnan(data).sum()), int(np.isinf(data).sum())
    finite = data[np.isfinite(data)].astype(np.float64)
    if not finite.size:
        return Statistics(np.nan, np.nan, np.nan, nans, infinities)
    return Statistics(float(finite.min()), float(finite.max()), float(finite.mean()), nans, infinities)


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
