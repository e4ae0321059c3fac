"""Digest a launch's arrays within a budget, and without waiting for a device."""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from msgspec.structs import replace

from allranks.arrays.blocks import BLOCK, LazyArray, whole_bounds
from allranks.arrays.digests import CHECKED_BYTES, digests_of
from allranks.arrays.leaves import device_shards, is_jax_array, plain_array
from allranks.arrays.spelling import shape_of, spell_bounds
from allranks.rank.probes.jax.identity import ByArray
from allranks.rank.probes.jax.private.keys import has_key_type
from allranks.trace.entries.values import Digest
from allranks.verbose import tolerate

SMALL = 1024  # elements; such an array is read whatever the budget
_MOST_COPIED_BYTES = 32 << 20  # on the devices, at one time


@dataclasses.dataclass(slots=True)
class Shard:
    """A part of an input or a result, which may be all of it."""

    role: str
    index: int
    shape: str  # of the whole
    bounds: str  # empty for the whole
    data: Any


RoleDigests = list[tuple[str, Digest]]  # each with its role


class DigestReader:
    """Reads arrays within a cell's budget, and calls `on_budget` for each that it leaves out.

    An array that is still being computed may be donated next, so it is copied on its device and read later.
    """

    def __init__(self, on_budget: Callable[[], None]) -> None:
        self._on_budget = on_budget
        self._budget = CHECKED_BYTES
        self._known: ByArray[list[Digest]] = ByArray()
        self._copies: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # those alive, by id
        self._room = 0  # for the copies of the arrays that are being read

    def begin_cell(self) -> None:
        self._budget = CHECKED_BYTES

    def read_all(
        self, values: Mapping[int, Any], roles: Mapping[int, str], later: list[Shard]
    ) -> dict[int, RoleDigests | None]:
        """The digests of a launch's inputs or results by their index, which spend the budget in the order given.

        One that cannot be read now gets None. Within the budget, copies of its shards are then added to `later`.
        """
        found: dict[int, RoleDigests | None] = dict.fromkeys(values)
        ready: list[Shard] = []
        unready: list[Shard] = []
        large = []  # JAX's arrays cannot change, so those that cost budget are read only once
        self._room = _MOST_COPIED_BYTES - sum(copy.nbytes for copy in self._copies.values())
        for index, value in values.items():
            known = self._known.get(value)
            if known is not None:
                found[index] = [(roles[index], replace(each, index=index)) for each in known]
                continue
            is_on_device = is_jax_array(value)
            is_ready = not is_on_device or plain_array(value).is_ready()
            shards = shards_of(value, index, roles[index])
            is_large = shards[0].data.size > SMALL
            if not self._afford(shards, is_large=is_large, needs_copy=not is_ready):
                continue
            if not is_ready:
                unready += shards
                continue
            ready += shards
            if is_on_device and is_large:
                large.append(index)
        copy_on_devices(unready)
        self._copies.update({id(shard.data): shard.data for shard in unready})
        later += unready

        new: dict[int, RoleDigests] = defaultdict(list)
        for role, digest in readings_of(ready):
            new[digest.index].append((role, digest))
        for index in large:
            self._known[values[index]] = [digest for _, digest in new[index]]
        return found | new

    def _afford(self, shards: list[Shard], *, is_large: bool, needs_copy: bool) -> bool:
        """Take these shards out of the budget, if it has room for them."""
        if not (is_large or needs_copy):
            return True
        size = bytes_of(shards)
        cost = size if is_large else 0
        if cost > self._budget or (needs_copy and size > self._room):
            self._on_budget()
            return False
        self._budget -= cost
        if needs_copy:
            self._room -= size
        return True


def readings_of(shards: Sequence[Shard]) -> RoleDigests:
    """The digest of each shard. Give many at once, since those of one shape are digested together."""
    alike = defaultdict(list)
    for position, shard in enumerate(shards):
        alike[shard.shape, shard.bounds].append(position)
    readings = {}
    for (shape, bounds), positions in alike.items():
        arrays = [shards[position].data for position in positions]
        digests = digests_of(arrays, shape, is_secret=has_key_type(arrays[0]))
        for position, digest in zip(positions, digests):
            shard = shards[position]
            readings[position] = shard.role, replace(digest, index=shard.index, shard=bounds)
    return [readings[position] for position in range(len(shards))]


def shards_of(value: Any, index: int, role: str) -> list[Shard]:
    """This rank's distinct shards of an array, or a host value in the type that the program gets."""
    if is_jax_array(value):
        value = plain_array(value)
        shape = shape_of(value)
        if value.is_fully_replicated:
            return [Shard(role, index, shape, "", value.addressable_data(0))]
        by_bounds = {spell_bounds(shard.bounds, value.shape): shard.data for shard in device_shards(value)}
        return [Shard(role, index, shape, bounds, by_bounds[bounds]) for bounds in sorted(by_bounds)]
    value = np.asarray(value)
    dtype = jax.dtypes.canonicalize_dtype(value.dtype)
    if value.size > BLOCK and dtype != value.dtype:
        value = LazyArray(value.shape, dtype, {whole_bounds(value.shape): value})
    else:
        value = value.astype(dtype, copy=False)
    return [Shard(role, index, shape_of(value), "", value)]


def copy_on_devices(shards: Sequence[Shard]) -> None:
    """Give the shards data of their own, which no launch can donate. One call for all takes a third of the time."""
    if shards:
        for shard, copy in zip(shards, jax.device_put([shard.data for shard in shards], may_alias=False)):
            shard.data = copy


def are_ready(shards: list[Shard]) -> bool:
    with tolerate("ask whether a copy is ready", RuntimeError, ValueError):
        return all(shard.data.is_ready() for shard in shards)
    return True  # its computation has failed, and so will reading it


def size_of(value: object) -> int:
    return math.prod(getattr(value, "shape", ()))


def bytes_of(shards: Iterable[Shard]) -> int:
    return sum(shard.data.nbytes for shard in shards)
