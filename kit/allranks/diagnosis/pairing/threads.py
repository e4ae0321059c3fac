"""Pair collectives with their peers, whichever thread makes them.

A rank numbers the collectives of its other threads apart from its own, since such a thread may run at its own pace, or
outlive the cell. That is right while all ranks divide the work alike. Where one rank's thread answers a call that a
peer makes itself, all calls of the group belong in one order. The probes leave what this takes in each record's `tag`.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict

import msgspec
import numpy as np

from allranks.diagnosis.grouping import all_of
from allranks.trace.cell import Call, Cell, Events, RankCell
from allranks.trace.entries.process import PAIRING
from allranks.trace.entries.values import Digests
from allranks.trace.masks import has_flag
from allranks.trace.records import IN_ORDER, Flag, Kind, digest
from allranks.trace.tables import Group


def with_threads_paired(cell: Cell) -> Cell:
    """The cell, with positions that count the calls of all threads in each group that needs it."""
    if not any(_is_counted(seen.events).any() for seen in cell.ranks.values()):
        return cell
    rows = {rank: _rows_by_group(cell, seen.events) for rank, seen in cell.ranks.items()}
    mixed = []
    for group in set(all_of(rows.values())):
        if _is_mixed(cell, {rank: by_group[group] for rank, by_group in rows.items()}):
            mixed.append(group)
    ranks = {}
    for rank, seen in cell.ranks.items():
        paired = dataclasses.replace(seen, events=seen.events.copy())
        for group in mixed:
            _put_in_one_order(paired, group, rows[rank][group])
        paired.events["tag"][_is_counted(paired.events)] = 0
        ranks[rank] = paired
    return dataclasses.replace(cell, ranks=ranks)


def pairs_by_order(cell: Cell, call: Call) -> bool:
    """Whether the runtime pairs this call by its order alone. JAX from 0.12 on pairs by program, on CPUs."""
    return not call.flags & Flag.LAUNCH or cell.ranks[call.rank].settings.get(PAIRING) == "order"


def _is_counted(events: Events) -> np.ndarray:
    """Which records are collectives of other threads, or follow one in their group."""
    found: np.ndarray = (events["tag"] > 0) & (events["kind"] == Kind.COLLECTIVE)
    return found


def _positions(events: Events) -> np.ndarray:
    """The position of each record among the calls of all threads."""
    tags = events["tag"].astype(np.uint64)
    return np.where(has_flag(events, Flag.BACKGROUND), tags, events["seq"] + tags)


def _rows_by_group(cell: Cell, events: Events) -> defaultdict[int, np.ndarray]:
    """The rows of a rank's collectives. A thread's launches, stored in a group for each program, rejoin their own."""
    has_position = (events["kind"] == Kind.COLLECTIVE) & (~has_flag(events, Flag.BACKGROUND) | (events["tag"] > 0))
    groups = np.where(has_position, events["group"], 0)
    is_launch = has_flag(events, Flag.LAUNCH)
    for key in np.unique(groups[has_position & is_launch & has_flag(events, Flag.BACKGROUND)]).tolist():
        groups[groups == key] = digest(Group(cell.tables.group(key).ranks))
    rows: defaultdict[int, np.ndarray] = defaultdict(lambda: np.zeros(0, np.intp))
    for key in np.unique(groups[has_position]).tolist():
        rows[key] = np.flatnonzero(groups == key)
    return rows


def _is_mixed(cell: Cell, rows: dict[int, np.ndarray]) -> bool:
    """Whether some rank's thread has made a call of this group in the place of a peer's own."""
    events = np.concatenate([cell.ranks[rank].events[own] for rank, own in rows.items()])
    owners = np.repeat(list(rows), [len(own) for own in rows.values()])
    positions = _positions(events)
    threads = np.flatnonzero(has_flag(events, Flag.BACKGROUND))
    own = np.flatnonzero(~has_flag(events, Flag.BACKGROUND))
    met, in_threads, in_own = np.intersect1d(positions[threads], positions[own], return_indices=True)
    if not len(met):
        # The ring may have lost that call. The ranks then come to one position with different counts of their own.
        counts = np.unique(np.stack([positions[own], events["seq"][own]]), axis=1)
        return bool(len(np.unique(counts[0])) < counts.shape[1])
    first = threads[in_threads[0]]
    call = cell.call(int(owners[first]), events[first])
    if _was_made_earlier(cell, call) and _own_calls_agree(cell, rows):
        return False
    return pairs_by_order(cell, call) or bool(events["signature"][own[in_own[0]]] == call.signature)


def _was_made_earlier(cell: Cell, call: Call) -> bool:
    """Whether a peer's thread made the same call before this cell began, so that this one may be its answer."""
    for seen in cell.ranks.values():
        earlier = seen.earlier[has_flag(seen.earlier, Flag.BACKGROUND) & (seen.earlier["group"] == call.group_id)]
        if np.any((earlier["seq"] == call.seq) & (earlier["signature"] == call.signature)):
            return True
    return False


def _own_calls_agree(cell: Cell, rows: dict[int, np.ndarray]) -> bool:
    """Whether the calls of the cell's threads pair up by themselves."""
    own = {}
    for rank, own_rows in rows.items():
        events = cell.ranks[rank].events[own_rows]
        own[rank] = events[~has_flag(events, Flag.BACKGROUND)]
    reached = {rank: events["seq"].max(initial=0) for rank, events in own.items()}
    furthest = max(reached.values())
    for rank, position in reached.items():
        if position < furthest and cell.ranks[rank].returned:
            return False
    together = np.concatenate(list(own.values()))
    return len(np.unique(together[["seq", "signature"]])) == len(np.unique(together["seq"]))


def _put_in_one_order(seen: RankCell, group: int, rows: np.ndarray) -> None:
    """Renumber these rows of a rank, in place, as the calls of one group."""
    events = seen.events
    calls = events[rows]
    own = calls[~has_flag(calls, Flag.BACKGROUND)]
    seen.digests = [_moved(entry, group, own) for entry in seen.digests]
    events["seq"][rows] = _positions(calls)
    events["group"][rows] = group
    events["chain"][rows] = 0  # it covers only the rank's own calls
    events["tag"][rows[has_flag(calls, Flag.BACKGROUND)]] = IN_ORDER


def _moved(entry: Digests, group: int, own: Events) -> Digests:
    """A launch's digests at its new position. If its record is gone, so is that, and they are left empty."""
    if entry.group != group:
        return entry
    index = int(np.searchsorted(own["seq"], entry.position))
    if index == len(own) or own["seq"][index] != entry.position:
        return msgspec.structs.replace(entry, digests=())
    return msgspec.structs.replace(entry, position=entry.position + int(own["tag"][index]))
