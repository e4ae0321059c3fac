"""Group the ranks that behave alike, so that the timeline of a thousand ranks needs only a few rows."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from allranks import english, ranges
from allranks.diagnosis.delays.table import Holdup
from allranks.diagnosis.findings import Finding
from allranks.trace.cell import Cell, RankCell
from allranks.trace.records import Kind

MAX_FOLDS = 16
_MAX_LIVE_ROWS = 8  # up to this size, each rank of a running cell has its own
_COMPARED_RECORDS = 32  # the last ones, where only the tails of rings were read


@dataclass(frozen=True)
class Fold:
    """Ranks that share a row of the timeline."""

    ranks: tuple[int, ...]
    culprit: bool
    mixed: bool = False  # these ranks may not be alike, but there was no room for more rows
    drawn: int | None = None  # by default the lowest

    @property
    def shown(self) -> int:
        """The rank whose records are drawn for all."""
        if self.drawn is None:
            return self.ranks[0]
        return self.drawn


def short_label(ranks: tuple[int, ...], width: int = 22) -> str:
    """Write `ranks 0-2`, or `512 ranks: 0,2,…` if the full label is wider than `width`."""
    label = english.label(ranks, in_full=True)
    if len(label) <= width:
        return label
    return f"{len(ranks):,} ranks: {ranks[0]},{ranks[1]},…"


def fold(cell: Cell, finding: Finding | None, late: Mapping[int, Holdup], apart: Collection[int]) -> list[Fold]:
    """Put every rank in one fold. Culprits and late ranks share only with their like, and those `apart` not at all."""
    culprits: set[int] = set()
    sides: dict[int, str] = {}
    if finding:
        culprits = set(finding.culprits)
        for side in finding.sides:
            sides.update(dict.fromkeys(side.ranks, side.what))

    def key(rank: int) -> Hashable:
        if rank not in cell.ranks:
            return rank in culprits, sides.get(rank), rank in cell.idle
        if rank in apart:
            return rank  # so that it gets a row of its own
        return rank in culprits, sides.get(rank), id(late.get(rank)), _behaviour(cell, cell.ranks[rank])

    def importance(ranks: list[int]) -> tuple[bool, bool, bool, int]:
        return ranks[0] in apart, ranks[0] in sides, ranks[0] in late, len(ranks)

    def unread(rank: int) -> int:
        if rank not in cell.ranks:
            return 0
        return cell.ranks[rank].unread

    groups = ranges.alike({rank: key(rank) for rank in range(cell.size)})
    groups.sort(key=importance, reverse=True)
    culprit_groups, other_groups = [], []
    for ranks in groups:
        if ranks[0] in culprits:
            culprit_groups.append(ranks)
        else:
            other_groups.append(ranks)
    folds = _limited_folds(culprit_groups, MAX_FOLDS // 2, culprit=True)
    folds += _limited_folds(other_groups, MAX_FOLDS - len(folds), culprit=False)
    if cell.read_whole:
        folds = [replace(fold, drawn=min(fold.ranks, key=unread)) for fold in folds]
    return sorted(folds, key=lambda fold: (fold.mixed, fold.ranks[0]))


def live_folds(cell: Cell, apart: Collection[int]) -> list[Fold]:
    """Fold the ranks of a cell that runs and has no finding.

    They are never all at the same call, so folding them by their calls would give other rows at each update.
    """
    if cell.size <= _MAX_LIVE_ROWS:
        apart = cell.everyone
    folds = [Fold((rank,), culprit=False) for rank in apart]
    rest = cell.everyone.difference(apart)
    for ranks in (rest - cell.idle, rest & cell.idle):
        if ranks:
            folds.append(Fold(tuple(sorted(ranks)), culprit=False, mixed=len(ranks) > 1))
    return sorted(folds, key=lambda fold: fold.ranks[0])


def _limited_folds(groups: list[list[int]], limit: int, *, culprit: bool) -> list[Fold]:
    """Make one fold per group. If that would be more than `limit`, the last groups share one."""
    folds = [Fold(tuple(ranks), culprit) for ranks in groups]
    if len(folds) <= limit:
        return folds
    rest = sorted(itertools.chain.from_iterable(groups[limit - 1 :]))
    return [*folds[: limit - 1], Fold(tuple(rest), culprit, mixed=True)]


def _behaviour(cell: Cell, seen: RankCell) -> Hashable:
    """Summarise a rank's calls and their outcomes. Times and peers are left out, since they differ on every rank."""
    events = seen.events
    if cell.read_whole:  # ranks of which more was read are no different for that
        events = events[-_COMPARED_RECORDS:]
    kinds = events["kind"].copy()  # contiguous, and so faster to compare
    on_device = kinds == Kind.MARK
    on_host = ~on_device
    signatures = np.where(kinds == Kind.COLLECTIVE, events["signature"], 0)
    columns = (kinds, events["state"], events["site"], signatures)
    calls = tuple(hash(column[on_host].tobytes()) for column in columns)
    # Devices run side by side, so the order of their records means nothing.
    device_states = np.sort(events["state"][on_device]).tobytes()

    compiles = []
    for operation_id in events["operation"][(kinds == Kind.TRACE) | (kinds == Kind.COMPILE)]:
        operation = cell.tables.operations.get(operation_id)
        if operation:
            compiles.append((operation.name, operation.reason))
    error_type = seen.error.type if seen.error else None
    return calls, device_states, tuple(compiles), bool(seen.returned), error_type, bool(seen.death)
