"""Compare the digests that ranks wrote at their launches, and at the end of a cell."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from allranks.arrays.rounding import is_rounding, precision_of
from allranks.ranges import alike
from allranks.trace.cell import Cell
from allranks.trace.entries import Digest, Digests, Frame, Replica, Role, Sketch
from allranks.trace.tables import Operation, Site

Holders = dict[Digest, list[int]]


@dataclass
class Comparison:
    """One input or result of one launch, or a shard of it, as the ranks have it."""

    cell: Cell
    launch: Digests
    versions: Holders  # the commonest first. Those that differ by rounding are one.
    is_rounded: bool = False

    @property
    def sides(self) -> list[list[int]]:
        return list(self.versions.values())

    @property
    def first(self) -> Digest:
        return next(iter(self.versions))

    @property
    def operation(self) -> Operation:
        return self.cell.tables.operations.get(self.launch.operation) or Operation()

    @property
    def frame(self) -> Frame | None:
        return self.cell.tables.sites.get(self.launch.site, Site()).frame

    @property
    def name(self) -> str:
        """Such as `params['kernel']`."""
        index, arguments = self.first.index, self.operation.arguments
        if self.launch.role == Role.RESULT:
            return f"result {index}"
        arguments = tuple(argument for argument in arguments if not argument.endswith(": token[] on each device"))
        return arguments[index].rpartition(": ")[0] if 0 <= index < len(arguments) else f"input {index}"


def unequal_digests(cell: Cell) -> Iterator[Comparison]:
    """In the order of launches, inputs before results. Of each group, none after its first real difference."""
    parted: dict[int, int] = {}
    for entries in _by_launch(cell, (Role.INPUT, Role.KEY, Role.RESULT)):
        launch = next(iter(entries.values()))[0]
        if launch.position > parted.get(launch.group, launch.position):
            continue
        for versions in _unequal_shards(entries):
            if len(versions) > 1 and launch.role != Role.KEY:
                parted[launch.group] = launch.position
            yield Comparison(cell, launch, versions, is_rounded=len(versions) == 1)


@dataclass
class ReplicaComparison:
    """A shard of a replicated array in a variable, whose hashes differ. Only its copies can tell rounding apart."""

    path: str
    versions: Holders  # the commonest first
    is_own: bool  # it may be meant to differ

    @property
    def sides(self) -> list[list[int]]:
        return list(self.versions.values())

    @property
    def first(self) -> Digest:
        return next(iter(self.versions))


def unequal_replicas(cell: Cell) -> Iterator[ReplicaComparison]:
    """Compare the replicated arrays that the cell changed on some rank. Yields the first unequal shard of each.

    A cell that did not run to its end on all ranks leaves them unequal as a matter of course, so it yields none.
    """
    if not _ran_to_its_end(cell):
        return
    new = _new_replicas(cell)
    latest = _latest_replicas(cell, new.keys())
    for path, is_own in new.items():
        versions = next(_unequal_shards(latest[path]), None)
        if versions:
            yield ReplicaComparison(path, versions, is_own)


def _ran_to_its_end(cell: Cell) -> bool:
    if cell.cut or cell.unfinished:
        return False
    return not any(seen.error or seen.stopped or seen.death for seen in cell.ranks.values())


def _new_replicas(cell: Cell) -> dict[str, bool]:
    """The paths that the cell changed, each with whether it may be meant to differ."""
    new: dict[str, bool] = {}
    for rank in sorted(cell.replicas):
        entries = cell.replicas[rank]
        if not entries or entries[-1].cell != cell.number:
            continue
        for replica in entries[-1].arrays:
            if replica.is_new:
                new[replica.path] = replica.is_own or new.get(replica.path, False)
    return new


def _latest_replicas(cell: Cell, paths: Collection[str]) -> dict[str, dict[int, list[Replica]]]:
    """What each rank last wrote of these paths, by path and rank. That may have been in an earlier cell."""
    latest: dict[str, dict[int, list[Replica]]] = defaultdict(dict)
    for rank, entries in cell.replicas.items():
        missing = set(paths)
        for entry in reversed(entries):
            if not missing:
                break
            for replica in entry.arrays:
                if replica.path in missing:
                    missing.remove(replica.path)
                    latest[replica.path][rank] = [replica]
    return latest


def _unequal_shards(entries: Mapping[int, Sequence[Digests | Replica]]) -> Iterator[Holders]:
    """Yield the versions of each shard on whose digests the ranks disagree. A single version means rounding."""
    classes = alike(entries, lambda own: tuple(map(id, own)))  # equal lines are one object
    if len(classes) < 2:
        return
    by_shard: dict[tuple[int, str], Holders] = defaultdict(lambda: defaultdict(list))
    for ranks in classes:
        for entry in entries[ranks[0]]:
            for digest in entry.digests:
                by_shard[digest.index, digest.shard][digest] += ranks
    for _, holders in sorted(by_shard.items()):
        if len({digest.value for digest in holders}) > 1:
            yield _merge_close(holders)


def identical_shards(cell: Cell) -> Iterator[Comparison]:
    """Sharded inputs from the hosts, of which all ranks hold the same data as different parts.

    Not those beside an input that differs, as positions and masks stand beside tokens: that loader knows its rank.
    """
    for entries in _by_launch(cell, (Role.SHARD,)):
        launch = next(iter(entries.values()))[0]
        group = cell.tables.groups.get(launch.group)
        by_index: dict[int, dict[int, Digest]] = defaultdict(dict)
        for rank, own in entries.items():
            for digest in own[0].digests:
                by_index[digest.index][rank] = digest
        if not group or any(len({d.value for d in digests.values()}) > 1 for digests in by_index.values()):
            continue
        for digests in by_index.values():
            first, shards = next(iter(digests.values())), {d.shard for d in digests.values()}
            if digests.keys() == group.members and len(shards) > 1 and not first.is_uniform:
                yield Comparison(cell, launch, {first: sorted(digests)})


def settled_disputes(cell: Cell) -> Iterator[tuple[int, int]]:
    """The group and position of each launch that the guard held for its values, once all have written them down."""
    disputed = {rank: entry for rank, seen in cell.ranks.items() for entry in seen.digests if entry.is_disputed}
    for ranks in alike(disputed, lambda entry: (entry.group, entry.position)):
        entry = disputed[ranks[0]]
        group = cell.tables.groups.get(entry.group)
        if group and group.members == set(ranks):
            yield entry.group, entry.position


def _by_launch(cell: Cell, roles: tuple[str, ...]) -> Iterator[Mapping[int, list[Digests]]]:
    """For each launch and role, the entries of each rank. Only launches of one program stand for each other."""
    found: dict[tuple[int, int, int, int], dict[int, list[Digests]]] = defaultdict(lambda: defaultdict(list))
    for rank, seen in cell.ranks.items():
        for entry in seen.digests:
            if entry.digests and entry.role in roles:
                found[entry.position, roles.index(entry.role), entry.group, entry.signature][rank].append(entry)
    return (found[key] for key in sorted(found))


def _merge_close(holders: Holders) -> Holders:
    merged: Holders = {}
    for digest in sorted(holders, key=lambda digest: -len(holders[digest])):
        # Where every rank has a version of its own, comparing each with all would take too long.
        known = next((other for other, _ in zip(merged, range(8)) if is_close(digest, other)), digest)
        merged.setdefault(known, []).extend(holders[digest])
    return {digest: sorted(merged[digest]) for digest in sorted(merged, key=lambda digest: -len(merged[digest]))}


def is_close(a: Digest, b: Digest) -> bool:
    """Whether they are equal, or differ only by rounding."""
    if a.value == b.value:
        return True
    if a.sketch and b.sketch:
        return _are_sketches_close(a.sketch, b.sketch)
    if a.sums and b.sums:
        return all(abs(x - y) <= max(s, t) for x, y, s, t in zip(a.sums, b.sums, a.slacks, b.slacks))
    precision = precision_of(a.shape)
    if not (precision and a.is_shown and b.is_shown):
        return False
    with contextlib.suppress(ValueError):  # a damaged line
        first, second = (np.array(each.value.strip("[]").split(", ")).astype(precision.dtype) for each in (a, b))
        return first.size == second.size and is_rounding(first, second, a.shape)
    return False


def _are_sketches_close(a: Sketch, b: Sketch) -> bool:
    if a.marks != b.marks or (a.are_counts and b.are_counts):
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
