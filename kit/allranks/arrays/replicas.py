"""At a cell's end, digest the arrays in the user's variables of which other ranks hold a copy."""

from __future__ import annotations

import re
import warnings
import weakref
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from allranks.arrays import digests
from allranks.arrays.blocks import on_host
from allranks.arrays.leaves import distinct_shards, is_copied, plain_array, portable, walk
from allranks.arrays.spelling import shape_of, spell_bounds
from allranks.english import listed
from allranks.trace.entries.cells import Problem
from allranks.trace.entries.values import Digest, Replica, Replicas
from allranks.trace.privacy import public_path
from allranks.verbose import tolerate

_MOST_ARRAYS = 5000  # at the end of one cell


class ReplicaTracker:
    """Follows these arrays from cell to cell, so that each is read once.

    `own_values` is given all of them by path, and returns the paths of those that may be meant to differ.
    """

    def __init__(self, own_values: Callable[[Mapping[str, object]], set[str]]) -> None:
        self._own_values = own_values
        self._seen: dict[str, weakref.ref[object]] = {}
        self._unread: set[str] = set()
        self._in_trace: set[str] = set()  # the paths whose latest entry has digests

    def follow(self, variables: Mapping[str, object]) -> None:
        """Take note of arrays that we have replaced ourselves, so that they do not count as the next cell's."""
        arrays = _replicated(walk(variables, "arrays").by_path)
        self._note_changes(arrays)
        self._own_values(arrays)

    def entries(self, cell: int, variables: Mapping[str, object], *, read: bool) -> list[Replicas | Problem]:
        """Return what the trace must learn after this cell.

        Without `read`, it only learns which digests no longer hold. What a failed cell left may never become ready,
        so that waits for a cell that succeeds.
        """
        found = walk(variables, "arrays")
        arrays = _replicated(found.by_path)
        changed = self._note_changes(arrays)
        own = self._own_values(arrays)
        outdated = (self._in_trace - arrays.keys()) | (self._in_trace & self._unread)

        entries: list[Replicas | Problem] = []
        read_now: dict[str, tuple[Digest, ...]] = {}
        if read:
            affordable = _within_budget(arrays, self._unread)
            entries += _problems(cell, len(self._unread) - len(affordable), found.cut_short)
            self._unread = set()
            for path, array in arrays.items():
                if path in affordable:
                    read_now[path] = _digest_shards(array)

        replicas = []
        for path, shard_digests in read_now.items():
            replicas.append(Replica(public_path(path), shard_digests, is_new=path in changed, is_own=path in own))
        for path in sorted(outdated - read_now.keys()):
            replicas.append(Replica(public_path(path)))
        self._in_trace = (self._in_trace - outdated) | read_now.keys()
        if replicas:
            entries.append(Replicas(cell, tuple(replicas)))
        return entries

    def _note_changes(self, arrays: Mapping[str, object]) -> set[str]:
        """Returns the paths that lead to another array than last time."""
        changed = set()
        for path, array in arrays.items():
            if path not in self._seen or self._seen[path]() is not array:
                changed.add(path)
        self._seen = {path: weakref.ref(array) for path, array in arrays.items()}
        self._unread = (self._unread | changed) & arrays.keys()
        return changed


def read_shard(variables: Mapping[str, object], path: str, bounds: str) -> np.ndarray | None:
    """Copy the shard that the trace knows by this path and these bounds. None if it is gone."""
    for private_path, array in _replicated(walk(variables, "arrays").by_path).items():
        if public_path(private_path) == path:
            data = _shards_by_bounds(array).get(bounds)
            return None if data is None else portable(on_host(data))
    return None


def _replicated(arrays: Mapping[str, object]) -> dict[str, Any]:
    """Keep the arrays that have copies, each under its deepest path.

    A shorter name for one, such as a loop's variable, may differ from rank to rank.
    """
    deepest: dict[int, str] = {}
    for path, array in arrays.items():
        if not is_copied(array):
            continue
        known = deepest.setdefault(id(array), path)
        if _depth(path) > _depth(known):
            deepest[id(array)] = path
    return {path: arrays[path] for path in deepest.values()}


def _depth(path: str) -> int:
    return len(re.findall(r"[.\[]", path))


def _within_budget(arrays: Mapping[str, Any], paths: set[str]) -> set[str]:
    """Choose which of these paths to read, the smallest arrays first."""
    chosen = set()
    budget = digests.CHECKED_BYTES
    for path in sorted(paths, key=lambda path: (arrays[path].size, path))[:_MOST_ARRAYS]:
        budget -= plain_array(arrays[path]).addressable_data(0).nbytes
        if budget < 0:
            break
        chosen.add(path)
    return chosen


def _digest_shards(array: Any) -> tuple[Digest, ...]:
    """Hash each shard. Returns nothing if the array's computation failed.

    A hash is enough, since the ranks are still there to be asked where hashes differ.
    """
    shape = shape_of(array)
    # Two teams of ranks may each have an array of one name.
    devices = sorted(device.id for device in array.sharding.device_set)
    index = zlib.crc32(repr((shape, devices)).encode())
    with tolerate("read a replicated array", RuntimeError, ValueError), warnings.catch_warnings(action="ignore"):
        parts = _shards_by_bounds(array).items()
        return tuple(Digest(shape, digests.fingerprint(data), index, bounds) for bounds, data in parts)
    return ()


def _shards_by_bounds(array: Any) -> dict[str, Any]:
    shape = plain_array(array).shape
    return {spell_bounds(bounds, shape): data for bounds, data in distinct_shards(array).items()}


def _problems(cell: int, skipped: int, cut_short: list[str]) -> list[Problem]:
    """Say what the check had to leave out: a number of arrays, and variables that were not searched in full."""
    problems = []
    if skipped:
        text = f"{skipped} large replicated arrays were not compared between ranks. `%ranks compare` does that."
        problems.append(Problem(text, cell))
    if cut_short:
        text = (
            f"There are too many parts in {listed(sorted(cut_short))} to search them all, so some replicated arrays "
            "there may not have been compared between ranks. `%ranks compare` does that for a part that you name."
        )
        problems.append(Problem(text, cell))
    return problems
