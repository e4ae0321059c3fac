"""Answer the notebook's questions about variables, in the forms of `allranks.protocol.variables`."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from allranks.arrays.digests import fingerprint
from allranks.arrays.leaves import is_array, is_jax_array, plain_array, portable, shards, walk
from allranks.arrays.spelling import shape_of, sharding_of
from allranks.errors import AllranksError
from allranks.protocol.variables import Container, GlobalArray, Layout, LocalValue, Piece, Statistics, Summary

_PLAIN_TYPES = (bool, int, float, complex, str, bytes, type(None))


def layout_of(leaf: Any) -> Layout:
    if not is_array(leaf):
        return Layout(dtype=type(leaf).__name__)
    dtype, _, shape = shape_of(leaf).partition("[")
    local, sharding = leaf.shape, sharding_of(leaf)
    if is_jax_array(leaf):
        local = leaf.sharding.shard_shape(leaf.shape)
        if leaf.is_deleted():
            sharding += " (donated or deleted)"
    return Layout(f"[{shape}", f"[{','.join(map(str, local))}]", dtype, sharding)


def local_values(leaf: object) -> np.ndarray:
    """What this rank holds of a leaf: its only shard, or all its shards end to end."""
    parts = [portable(data) for data in shards(leaf).values()]
    if len(parts) == 1:
        return parts[0]
    return np.concatenate([part.ravel() for part in parts])


def summarise(leaf: Any) -> Summary:
    if is_jax_array(leaf) and leaf.is_deleted():
        return Summary("deleted", "donated or deleted")
    if not (is_array(leaf) or isinstance(leaf, int | float | complex)):
        return _summarise_text(leaf)
    data = local_values(leaf)
    if data.dtype.kind not in "biufc":
        return _summarise_text(leaf)
    shown = shape_of(leaf) if is_array(leaf) else type(leaf).__name__
    if is_jax_array(leaf) and not leaf.is_fully_addressable and not leaf.is_fully_replicated:
        return Summary(fingerprint(data), f"{shown}, own shard", _statistics(data), tuple(sorted(shards(leaf))))
    return Summary(fingerprint(data), shown, _statistics(data))


def _summarise_text(leaf: object) -> Summary:
    text = re.sub(r" at 0x[0-9a-f]+", "", repr(leaf))  # addresses differ from rank to rank
    return Summary(hashlib.sha1(text.encode(errors="surrogatepass")).hexdigest(), text[:60])


def _statistics(data: np.ndarray) -> Statistics:
    real = np.abs(data) if data.dtype.kind == "c" else data
    nans, infinities = int(np.isnan(real).sum()), int(np.isinf(real).sum())
    finite = real[np.isfinite(real)].astype(np.float64)
    if not finite.size:
        return Statistics(np.nan, np.nan, np.nan, nans, infinities)
    return Statistics(float(finite.min()), float(finite.max()), float(finite.mean()), nans, infinities)


def piece_of(value: Any) -> Piece:
    """This rank's piece of a value. An object of another class becomes a dict of its arrays, or else its repr."""
    if is_jax_array(value) and not value.is_fully_addressable:
        own = {index: portable(data) for index, data in shards(value).items()}
        return GlobalArray(plain_array(value).shape, own)
    if is_array(value):
        return LocalValue(portable(np.asarray(plain_array(value))))
    if isinstance(value, Mapping):
        return Container(dict, {_plain_key(key): piece_of(item) for key, item in value.items()})
    if type(value) in (list, tuple):
        return Container(type(value), {position: piece_of(item) for position, item in enumerate(value)})
    if type(value) in _PLAIN_TYPES:
        return LocalValue(value)
    arrays = walk({"": value}, arrays_only=True)
    if arrays.cut_short:
        raise AllranksError(f"This {type(value).__name__} has too many parts to pull at once. Name one of them.")
    if not arrays.by_path:
        return LocalValue(repr(value))
    if list(arrays.by_path) == [".value"]:  # a box around one array, such as a Flax variable
        return piece_of(arrays.by_path[".value"])
    return Container(dict, {path.removeprefix("."): piece_of(array) for path, array in arrays.by_path.items()})


def _plain_key(key: object) -> str | int:
    return key if isinstance(key, str | int) else repr(key)
