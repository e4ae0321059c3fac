"""Compare the digests that ranks wrote at their launches."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from allranks.arrays.rounding import is_rounding, precision_of
from allranks.diagnosis.grouping import differ, first_value, variants
from allranks.ranges import alike
from allranks.trace.cell import Cell
from allranks.trace.entries.base import Frame
from allranks.trace.entries.values import Digest, DigestRole, Digests, Replica, Sketch
from allranks.trace.tables import Operation, Site, argument_name, called_name

Holders = dict[Digest, list[int]]  # the ranks that have each version
_Entries = Mapping[int, list[Digests]]  # of one launch and role, by rank
_MOST_COMPARED = 8  # where every rank has a version of its own, comparing each with all would take too long


@dataclass
class Copies:
    """The copies that ranks hold of one array or shard."""

    versions: Holders  # the commonest first. Those that differ by rounding are one.

    @property
    def sides(self) -> list[list[int]]:
        return list(self.versions.values())

    @property
    def first(self) -> Digest:
        return next(iter(self.versions))


@dataclass
class Comparison(Copies):
    """One input or result of one launch, or a shard of it, as the ranks have it."""

    cell: Cell
    launch: Digests
    is_rounded: bool = False

    @property
    def operation(self) -> Operation:
        return self.cell.tables.operation(self.launch.operation)

    @property
    def site(self) -> Site:
        return self.cell.tables.site(self.launch.site)

    @property
    def frame(self) -> Frame | None:
        return self.site.frame

    @property
    def function(self) -> str:
        return called_name(self.operation, self.site)

    @property
    def name(self) -> str:
        """Such as `params['kernel']`."""
        index = self.first.index
        if self.launch.role == DigestRole.RESULT:
            return f"result {index}"
        return argument_name(self.operation, index)


def unequal_digests(cell: Cell) -> Iterator[Comparison]:
    """The inputs and results that differ between ranks, in the order of launches, and inputs before results.

    Of each group there are none after its first real difference, since that spoils what follows.
    """
    diverged_at: dict[int, int] = {}
    for entries in _by_launch(cell, (DigestRole.INPUT, DigestRole.KEY, DigestRole.RESULT)):
        launch = first_value(entries)[0]
        if launch.position > diverged_at.get(launch.group, launch.position):
            continue
        for versions in unequal_shards(entries):
            if len(versions) > 1 and launch.role != DigestRole.KEY:
                diverged_at[launch.group] = launch.position
            yield Comparison(versions, cell, launch, is_rounded=len(versions) == 1)


def unequal_shards(entries: Mapping[int, Sequence[Digests | Replica]]) -> Iterator[Holders]:
    """The versions of each shard on whose digests the ranks disagree. A single version means rounding."""
    classes = alike(entries, lambda own: tuple(map(id, own)))  # equal lines are one object
    if len(classes) < 2:
        return
    by_shard: dict[tuple[int, str], Holders] = defaultdict(lambda: defaultdict(list))
    for ranks in classes:
        for entry in entries[ranks[0]]:
            for digest in entry.digests:
                by_shard[digest.index, digest.shard][digest] += ranks
    for _, holders in sorted(by_shard.items()):
        if _values_differ(holders):
            yield _merge_close(holders)


def _values_differ(digests: Iterable[Digest]) -> bool:
    return differ(digest.value for digest in digests)


def identical_shards(cell: Cell) -> Iterator[Comparison]:
    """Sharded inputs from the hosts, of which all ranks hold the same data as different parts.

    Not data beside other data that differs, as positions and masks stand beside tokens: that loader knows its rank.
    Random keys do not come from the loader, so they count by themselves.
    """
    for entries in _by_launch(cell, (DigestRole.SHARD,)):
        launch = first_value(entries)[0]
        group = cell.tables.groups.get(launch.group)
        if not group:
            continue
        by_index: dict[int, dict[int, Digest]] = defaultdict(dict)
        for rank, own in entries.items():
            for digest in own[0].digests:
                by_index[digest.index][rank] = digest
        differing = [first_value(digests) for digests in by_index.values() if _values_differ(digests.values())]
        has_own_data = not all(digest.is_key for digest in differing)
        for digests in by_index.values():
            first = first_value(digests)
            if first.is_uniform or first in differing or digests.keys() != group.members:
                continue
            if has_own_data and (first.may_be_shared or not first.is_key):
                continue
            if differ(digest.shard for digest in digests.values()):
                yield Comparison({first: sorted(digests)}, cell, launch)


def settled_disputes(cell: Cell) -> Iterator[tuple[int, int]]:
    """The group and position of each launch that the guard held for its values, once all have written them down."""
    disputed = {}
    for rank, seen in cell.ranks.items():
        for entry in seen.digests:
            if entry.is_disputed:
                disputed[rank] = entry.group, entry.position
    for ranks, (key, position) in variants(disputed):
        group = cell.tables.groups.get(key)
        if group and group.members == set(ranks):
            yield key, position


def _by_launch(cell: Cell, roles: tuple[str, ...]) -> list[_Entries]:
    """For each launch and role, the entries of each rank. Only launches of one program stand for each other."""
    found: dict[tuple[int, ...], dict[int, list[Digests]]] = defaultdict(lambda: defaultdict(list))
    for rank, seen in cell.ranks.items():
        for entry in seen.digests:
            if entry.digests and entry.role in roles:
                found[entry.position, roles.index(entry.role), entry.group, entry.signature][rank].append(entry)
    return [found[key] for key in sorted(found)]


def _merge_close(holders: Holders) -> Holders:
    """Take versions that differ only by rounding for the commonest of them."""
    merged: Holders = {}
    for digest in _commonest_first(holders):
        known = _close_one(digest, merged)
        merged.setdefault(known, []).extend(holders[digest])
    return {digest: sorted(merged[digest]) for digest in _commonest_first(merged)}


def _commonest_first(holders: Holders) -> list[Digest]:
    return sorted(holders, key=lambda digest: -len(holders[digest]))


def _close_one(digest: Digest, known: Iterable[Digest]) -> Digest:
    """A known version that is close to this one, or else itself."""
    for other in itertools.islice(known, _MOST_COMPARED):
        if is_close(digest, other):
            return other
    return digest


def is_close(a: Digest, b: Digest) -> bool:
    """Whether two versions are equal, or differ only by rounding."""
    if a.value == b.value:
        return True
    if a.sketch and b.sketch:
        return _are_sketches_close(a.sketch, b.sketch)
    if a.sums and b.sums:
        return all(abs(x - y) <= max(s, t) for x, y, s, t in zip(a.sums, b.sums, a.slacks, b.slacks))
    if a.is_shown and b.is_shown:
        return _are_elements_close(a, b)
    return False


def _are_elements_close(a: Digest, b: Digest) -> bool:
    precision = precision_of(a.shape)
    if not precision:
        return False
    with contextlib.suppress(ValueError):  # a damaged line
        first = np.array(a.value.strip("[]").split(", ")).astype(precision.dtype)
        second = np.array(b.value.strip("[]").split(", ")).astype(precision.dtype)
        return first.size == second.size and is_rounding(first, second, a.shape)
    return False


def _are_sketches_close(a: Sketch, b: Sketch) -> bool:
    if a.marks != b.marks:
        return False
    if a.are_counts and b.are_counts:  # whole numbers are not rounded
        return False
    limit = 0.0
    for limit_a, limit_b, sample_a, sample_b in zip(a.limits, b.limits, (*a.samples, 0), (*b.samples, 0)):
        limit = max(limit_a, limit_b)
        if sample_a != sample_b:
            break
    return _distance(a.sums, b.sums) <= limit


def typical_difference(a: Digest, b: Digest) -> float:
    """An estimate of the root mean square over the elements, or 0 if the digests give none."""
    if a.size <= 0:
        return 0
    if a.sketch and b.sketch:
        return _distance(a.sketch.sums, b.sketch.sums) / math.sqrt(a.size)
    return _distance(a.sums, b.sums) / math.sqrt(a.size * max(len(a.sums), 1))


def _distance(a: Sequence[float], b: Sequence[float]) -> float:
    return math.hypot(*(x - y for x, y in zip(a, b)))
