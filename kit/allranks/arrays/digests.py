"""Digests of arrays, so that ranks can compare their copies without sending them."""

from __future__ import annotations

import hashlib
import math
import re
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from allranks.arrays.leaves import is_jax_array, plain_array, portable, shards, walk
from allranks.arrays.spelling import shape_of
from allranks.protocol.engine import ReplicaChanges, ShardKey
from allranks.verbose import tolerate

CHECKED_BYTES = 256 << 20  # of replicated arrays, at the launches of one cell, and again at its end
CHECKED_ARRAYS = 5000


def blocks(data: np.ndarray, length: int = 1 << 16) -> Iterator[np.ndarray]:
    """The elements in order, a few at a time, so that no copy of a large array is made."""
    row = data.reshape(-1) if data.flags.c_contiguous else data.flat
    for start in range(0, data.size, length):
        yield portable(row[start : start + length])


def fingerprint(data: np.ndarray) -> str:
    """All NaNs count as equal, and so do the two zeros."""
    hashed = hashlib.sha1(repr((data.shape, portable(np.empty(0, data.dtype)).dtype.str)).encode())
    for block in blocks(np.asarray(data)):
        if block.dtype.kind in "fc":
            block = block + 0
            block[np.isnan(block)] = np.nan
        hashed.update(repr(block.tolist()).encode() if block.dtype.hasobject else block.tobytes())
    return hashed.hexdigest()[:16]


class ReplicaDigests:
    """Follows, from cell to cell, the arrays of which other ranks hold a copy. Each array is read once."""

    def __init__(self, own_values: Callable[[Mapping[str, object]], set[str]]) -> None:
        self._own_values = own_values
        self._seen: dict[str, weakref.ref[object]] = {}
        self._unread: set[str] = set()

    def changes(self, variables: Mapping[str, object], *, read: bool) -> ReplicaChanges:
        """What a failed cell left may never become ready, so without `read` it waits for a cell that succeeds."""
        found = walk(variables, "arrays")
        arrays = _by_deepest_path({path: leaf for path, leaf in found.by_path.items() if is_copied(leaf)})
        changed = [path for path, array in arrays.items() if path not in self._seen or self._seen[path]() is not array]
        gone = self._seen.keys() - arrays.keys()
        digests: dict[str, dict[ShardKey, str]] = {path: {} for path in [*gone, *changed]}
        self._seen = {path: weakref.ref(array) for path, array in arrays.items()}
        self._unread = self._unread.union(changed).intersection(arrays)
        own = sorted(self._own_values(arrays).intersection(changed))
        if not read:
            return ReplicaChanges(changed, digests, skipped=0, cut_short=[], own=own)

        due = sorted(self._unread, key=lambda path: (arrays[path].size, path))
        self._unread = set()
        budget, skipped = CHECKED_BYTES, 0
        for number, path in enumerate(due):
            budget -= plain_array(arrays[path]).addressable_data(0).nbytes
            if budget < 0 or number >= CHECKED_ARRAYS:
                skipped += 1
            else:
                digests[path] = _digest_shards(arrays[path])
        return ReplicaChanges(changed, digests, skipped, found.cut_short, own)


def _by_deepest_path(arrays: Mapping[str, object]) -> dict[str, Any]:
    """Keep one path per array. A shorter name for it, such as a loop's variable, may differ from rank to rank."""
    deepest: dict[int, str] = {}
    for path, array in arrays.items():
        known = deepest.setdefault(id(array), path)
        if _depth(path) > _depth(known):
            deepest[id(array)] = path
    return {path: arrays[path] for path in deepest.values()}


def _depth(path: str) -> int:
    return len(re.findall(r"[.\[]", path))


def is_copied(leaf: Any) -> bool:
    """Whether it is a global array of which several devices hold the same part."""
    if not is_jax_array(leaf) or leaf.is_fully_addressable or leaf.is_deleted() or not leaf.size:
        return False
    sharding = leaf.sharding
    distinct_shards = 1 if sharding.is_fully_replicated else leaf.size // math.prod(sharding.shard_shape(leaf.shape))
    return bool(distinct_shards < len(sharding.device_set) and sharding.addressable_devices)


def _digest_shards(array: Any) -> dict[ShardKey, str]:
    """Empty if the array's computation failed."""
    shape = shape_of(array)
    devices = hash(tuple(sorted(device.id for device in array.sharding.device_set)))
    with tolerate("read a replicated array", RuntimeError, ValueError), warnings.catch_warnings(action="ignore"):
        return {ShardKey(shape, devices, index): fingerprint(data) for index, data in shards(array).items()}
    return {}
