"""Digest a launch's arrays within a budget, and without waiting for a device."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from msgspec.structs import replace

from allranks.arrays.digests import CHECKED_BYTES, digest_of
from allranks.arrays.leaves import device_shards, is_jax_array, plain_array
from allranks.arrays.spelling import shape_of, spell_bounds
from allranks.rank.probes.jax.identity import ByArray
from allranks.rank.probes.jax.private.keys import has_key_type
from allranks.trace.entries.values import Digest
from allranks.verbose import tolerate

SMALL = 1024  # elements; such an array is read whatever the budget
_MOST_COPIED_BYTES = 32 << 20  # on the devices, at one time


@dataclasses.dataclass
class Shard:
    """A part of an input or a result, which may be all of it."""

    role: str
    index: int
    shape: str  # of the whole
    bounds: str  # empty for the whole
    data: Any

    def digest(self) -> Digest:
        digest = digest_of(np.asarray(self.data), self.shape, is_secret=has_key_type(self.data))
        return replace(digest, index=self.index, shard=self.bounds)


RoleDigests = list[tuple[str, Digest]]  # each with its role


class DigestReader:
    """Reads arrays within a cell's budget, and calls `on_budget` for each that it leaves out.

    An array that is still being computed may be donated next, so it is copied on its device and read later.
    """

    def __init__(self, on_budget: Callable[[], None]) -> None:
        self._on_budget = on_budget
        self._budget = CHECKED_BYTES
        self._known: ByArray[list[Digest]] = ByArray()
        self._copied_bytes = 0

    def begin_cell(self) -> None:
        self._budget, self._copied_bytes = CHECKED_BYTES, 0

    def read(self, value: Any, index: int, role: str, later: list[Shard]) -> RoleDigests | None:
        """The digests of a launch's input or result with this index, or None if it cannot be read now.

        Within the budget, copies of its shards are then added to `later`.
        """
        if (known := self._known.get(value)) is not None:
            return [(role, replace(each, index=index)) for each in known]
        is_on_device = is_jax_array(value)
        is_ready = not is_on_device or plain_array(value).is_ready()
        shards = shards_of(value, index, role)
        if not self._afford(shards, needs_copy=not is_ready):
            return None
        if not is_ready:
            for shard in shards:
                shard.data = jax.device_put(shard.data, may_alias=False)
            later += shards
            return None
        found = readings_of(shards)
        if is_on_device:
            self._known[value] = [digest for _, digest in found]
        return found

    def read_copies(self, shards: list[Shard]) -> RoleDigests:
        self._copied_bytes -= bytes_of(shards)
        return readings_of(shards)

    def _afford(self, shards: list[Shard], *, needs_copy: bool) -> bool:
        """Take these shards out of the budget, if it has room for them."""
        size = bytes_of(shards)
        cost = size
        if shards[0].data.size <= SMALL:
            cost = 0
        copies_too_much = needs_copy and self._copied_bytes + size > _MOST_COPIED_BYTES
        if cost > self._budget or copies_too_much:
            self._on_budget()
            return False
        self._budget -= cost
        if needs_copy:
            self._copied_bytes += size
        return True


def readings_of(shards: Iterable[Shard]) -> RoleDigests:
    return [(shard.role, shard.digest()) for shard in shards]


def shards_of(value: Any, index: int, role: str) -> list[Shard]:
    """This rank's distinct shards of an array, or a host value in the type that the program gets."""
    if is_jax_array(value):
        value = plain_array(value)
        if value.is_fully_replicated:
            by_bounds = {"": value.addressable_data(0)}
        else:
            by_bounds = {spell_bounds(shard.bounds, value.shape): shard.data for shard in device_shards(value)}
    else:
        value = np.asarray(value)
        value = value.astype(jax.dtypes.canonicalize_dtype(value.dtype), copy=False)
        by_bounds = {"": value}
    shape = shape_of(value)
    return [Shard(role, index, shape, bounds, by_bounds[bounds]) for bounds in sorted(by_bounds)]


def are_ready(shards: list[Shard]) -> bool:
    with tolerate("ask whether a copy is ready", RuntimeError, ValueError):
        return all(shard.data.is_ready() for shard in shards)
    return True  # its computation has failed, and so will reading it


def size_of(value: object) -> int:
    return math.prod(getattr(value, "shape", ()))


def bytes_of(shards: Iterable[Shard]) -> int:
    return sum(shard.data.nbytes for shard in shards)
