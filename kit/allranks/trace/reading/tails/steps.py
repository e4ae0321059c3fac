"""Decide what to read of a large trace. Every tail is read, and the rest only where a verdict may rest on it:

1. Of the ranks that end alike, one is read whole, since the diagnosis asks one rank of each side for its history.
2. So are both ends of the messages that are waited for, or whose counts differ (`routes`).
3. Other rings are searched backwards for what their tails lack: an open call, or the last call in a group (`search`).
4. Where running hashes differ, the position at which the ranks diverged is found, and read from all (`hashes`).

Each step has a budget. Ranks that it leaves in doubt are named as a gap in the evidence.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable

import numpy as np

from allranks import english
from allranks.trace.cell import Cell, RankCell
from allranks.trace.masks import is_ordered
from allranks.trace.reading.tails import hashes, search
from allranks.trace.reading.tails.partial import PartialCell, usual_then_rarest
from allranks.trace.reading.tails.routes import Routes
from allranks.trace.records import Kind

_COMPARED_COLLECTIVES = 8


def read_further(partial: PartialCell) -> None:
    """Take the steps above, for a cell of which the tails have been read."""
    if not partial.ranks:
        return
    groups_in_tails = set(partial.last_positions)
    usual, *others = usual_then_rarest(partial.ranks, _ending)
    rarest_first = [*others, usual]
    partial.read_whole([ranks[0] for ranks in (usual, *others)], reserve=0.6)

    routes = Routes(partial.ranks[rank] for rank in itertools.chain(*rarest_first))
    partial.read_whole([rank for rank in routes.ends() if rank in partial.ranks], reserve=0.35)
    partial.in_doubt |= (routes.uncounted() | routes.at_new_lines) & partial.ranks.keys()

    search.find_rare_groups(partial, usual[0], groups_in_tails)
    partial.search_left = partial.budget.search
    search.complete_tails(partial, rarest_first, groups_in_tails)

    partial.search_left = partial.budget.search
    hashes.find_divergences(partial)


def say_what_is_unread(partial: PartialCell, cell: Cell) -> None:
    """Add to `cell` how much was read, and whose unread records could change its verdict."""
    unread = sum(seen.unread for seen in cell.ranks.values())
    read = sum(len(seen.events) for seen in cell.ranks.values())
    if unread:
        cell.problems += (
            f"The trace is large, so {read:,} of its {read + unread:,} records were read: the last of each rank, and "
            "earlier ones where ranks differ. Of the rest, running hashes cover the collectives of groups that are "
            "still in use, but not their element types, lines or times, nor any messages.",
        )
    doubtful = (partial.in_doubt | partial.misleading) & cell.ranks.keys()
    if ranks := partial.with_unread(doubtful):
        cell.gaps += (f"Earlier records of {english.label(ranks)} were not read, and could change this verdict.",)
    for rank in partial.misleading & cell.ranks.keys():
        cell.ranks[rank].torn = True  # so that no rule blames it for a call that seems to be missing


def _ending(seen: RankCell) -> Hashable:
    """What ranks share if they end alike: their fate, their open calls, and their last calls."""
    error = seen.error.type if seen.error else ""
    fate = bool(seen.death), bool(seen.condition), error, seen.stopped, seen.ended, seen.torn
    events = seen.events
    rows = np.flatnonzero(is_ordered(events))[-_COMPARED_COLLECTIVES:]
    collectives = b"".join(events[name][rows].tobytes() for name in ("seq", "signature", "element", "site"))
    last_site = events["site"][events["kind"] != Kind.MARK][-1:].tobytes()
    return fate, search.open_calls(events), collectives, last_site
