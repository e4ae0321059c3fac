"""Answer the notebook's questions about variables."""

from __future__ import annotations

import hashlib
import re
import warnings
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from allranks.arrays.leaves import is_array, is_jax_array, plain_array, portable, shards, walk
from allranks.arrays.spelling import shape_of, sharding_of

CHECKED_BYTES = 256 << 20  # of replicated arrays, at the end of one cell
CHECKED_ARRAYS = 5000


def describe(leaf: Any) -> dict[str, str]:
    if not is_array(leaf):
        return {"global shape": "", "local shape": "", "dtype": type(leaf).__name__, "sharding": ""}
    dtype, _, shape = shape_of(leaf).partition("[")
    local = leaf.sharding.shard_shape(leaf.shape) if is_jax_array(leaf) else leaf.shape
    deleted = " (donated or deleted)" if is_jax_array(leaf) and leaf.is_deleted() else ""
    spelled = f"[{','.join(map(str, local))}]"
    return {
        "global shape": f"[{shape}",
        "local shape": spelled,
        "dtype": dtype,
        "sharding": sharding_of(leaf) + deleted,
    }


def fingerprint(data: np.ndarray) -> str:
    """All NaNs count as equal, and so do the two zeros."""
    data = portable(data)
    if data.dtype.kind in "fc":
        data = np.where(np.isnan(data), np.nan, data + 0).astype(data.dtype)
    content = repr(data.tolist()).encode() if data.dtype.hasobject else np.ascontiguousarray(data).tobytes()
    return hashlib.sha1(repr((data.shape, data.dtype.str)).encode() + content).hexdigest()[:16]


def local_values(leaf: Any) -> np.ndarray:
    """What this rank holds of a leaf: its only shard, or all its shards end to end."""
    parts = list(map(portable, shards(leaf).values()))
    return parts[0] if len(parts) == 1 else np.concatenate([part.ravel() for part in parts])


def summarise(leaf: Any) -> dict[str, Any]:
    """A digest and statistics, which are all that travels unless ranks differ."""
    if is_jax_array(leaf) and leaf.is_deleted():
        return {"digest": "deleted", "shown": "donated or deleted", "numeric": False}
    if not (is_array(leaf) or isinstance(leaf, int | float | complex)) or local_values(leaf).dtype.kind not in "biufc":
        text = re.sub(r" at 0x[0-9a-f]+", "", repr(leaf))
        return {"digest": hashlib.sha1(text.encode(errors="replace")).hexdigest(), "shown": text[:60], "numeric": False}
    data = local_values(leaf)
    real = np.abs(data) if data.dtype.kind == "c" else data
    finite = real[np.isfinite(real)].astype(np.float64)
    sharded = is_jax_array(leaf) and not leaf.is_fully_addressable and not leaf.is_fully_replicated
    return {
        "digest": fingerprint(data),
        "shown": shape_of(leaf) + (", own shard" if sharded else "") if is_array(leaf) else type(leaf).__name__,
        "numeric": True,
        "part": sorted(shards(leaf)) if sharded else None,
        **{name: float(getattr(finite, name)()) if finite.size else np.nan for name in ("min", "max", "mean")},
        "NaN": int(np.isnan(real).sum()),
        "Inf": int(np.isinf(real).sum()),
    }


def as_parts(value: Any) -> tuple[str, Any]:
    """A value in a form that the notebook can read without JAX or the user's classes, tagged with what it is."""
    if is_jax_array(value) and not value.is_fully_addressable:
        parts = {index: portable(data) for index, data in shards(value).items()}
        return "global", (plain_array(value).shape, parts)
    if is_array(value):
        return "local", portable(np.asarray(plain_array(value)))
    if isinstance(value, Mapping):
        return "dict", {key if isinstance(key, str | int) else repr(key): as_parts(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value).__name__, [as_parts(item) for item in value]
    if type(value) in (bool, int, float, complex, str, bytes, type(None)):
        return "local", value
    inside = {path.removeprefix("."): as_parts(leaf) for path, leaf in walk({"": value}, arrays_only=True)}
    if list(inside) == ["value"]:  # a box around one array, such as a Flax variable
        return inside["value"]
    return ("dict", inside) if inside else ("local", repr(value))


class Replicas:
    """Digests of arrays of which other ranks hold a copy. Each array is read once."""

    def __init__(self) -> None:
        self._seen: dict[str, weakref.ref[Any]] = {}
        self._unread: set[str] = set()

    def changes(self, variables: Mapping[str, Any], *, read: bool) -> dict[str, Any]:
        """The paths that changed, new digests by path and shard (None where unknown), and how many were skipped."""
        now = _by_own_path((path, leaf) for path, leaf in walk(variables, arrays_only=True) if _is_copied(leaf))
        changed = [path for path, leaf in now.items() if path not in self._seen or self._seen[path]() is not leaf]
        digests: dict[str, Any] = dict.fromkeys([*(self._seen.keys() - now.keys()), *changed])
        self._seen = {path: weakref.ref(leaf) for path, leaf in now.items()}
        # What a failed cell left may never become ready, so it waits for the next cell that succeeds.
        due = self._unread.union(changed).intersection(now)
        due, self._unread = (due, set()) if read else (set(), due)
        budget, skipped = CHECKED_BYTES, 0
        for number, path in enumerate(sorted(due, key=lambda path: (now[path].size, path))):
            leaf = now[path]
            budget -= plain_array(leaf).addressable_data(0).nbytes
            if budget < 0 or number >= CHECKED_ARRAYS:
                skipped += 1
                continue
            # Two teams of ranks may each have an array of this name, on devices of their own.
            layout = (shape_of(leaf), hash(tuple(sorted(device.id for device in leaf.sharding.device_set))))
            with warnings.catch_warnings(action="ignore"):
                digests[path] = {(*layout, index): fingerprint(data) for index, data in _readable_shards(leaf)}
        return {"changed": changed, "digests": digests, "skipped": skipped}


def _by_own_path(leaves: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """An array's path is its deepest. Another name for it may well point to a different array on each rank."""
    paths: dict[int, tuple[str, Any]] = {}
    for path, leaf in leaves:
        known = paths.setdefault(id(leaf), (path, leaf))[0]
        if len(re.findall(r"[.\[]", path)) > len(re.findall(r"[.\[]", known)):
            paths[id(leaf)] = path, leaf
    return dict(paths.values())


def _is_copied(leaf: Any) -> bool:
    if not is_jax_array(leaf) or leaf.is_fully_addressable or leaf.is_deleted() or not leaf.size:
        return False
    parts = leaf.size // max(1, int(np.prod(leaf.sharding.shard_shape(leaf.shape))))
    return bool(parts < len(leaf.sharding.device_set) and leaf.sharding.addressable_devices)


def _readable_shards(leaf: Any) -> Iterable[tuple[Any, np.ndarray]]:
    try:
        return shards(leaf).items()
    except (RuntimeError, ValueError):  # its computation failed
        return ()
