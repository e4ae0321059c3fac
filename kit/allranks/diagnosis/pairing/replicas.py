"""Compare the digests that ranks wrote of their replicated variables at the end of a cell."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from allranks.diagnosis.pairing.digests import Copies, unequal_shards
from allranks.trace.cell import Cell
from allranks.trace.entries.values import Replica


@dataclass
class ReplicaComparison(Copies):
    """A shard of a replicated array in a variable, whose hashes differ. Only its copies can tell rounding apart."""

    path: str
    is_own: bool  # it may be meant to differ


def unequal_replicas(cell: Cell) -> Iterator[ReplicaComparison]:
    """Compare the replicated arrays that the cell changed on some rank. Yields the first unequal shard of each.

    A cell that did not run to its end on all ranks leaves them unequal as a matter of course, so it yields none.
    """
    if not _ran_to_its_end(cell):
        return
    new = _new_replicas(cell)
    latest = _latest_replicas(cell, new.keys())
    for path, is_own in new.items():
        versions = next(unequal_shards(latest[path]), None)
        if versions:
            yield ReplicaComparison(versions, path, is_own)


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
