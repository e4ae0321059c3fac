"""Find collectives that several threads of a rank issue, so that their order is left to chance."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator

import numpy as np

from allranks.diagnosis.divergence.swaps import Swap, operands_of
from allranks.diagnosis.grouping import differ
from allranks.diagnosis.pairing.threads import pairs_by_order
from allranks.trace.cell import Call, Cell, Events
from allranks.trace.masks import has_flag
from allranks.trace.records import Flag, Kind

_MOST_CALLS = 1000  # of each rank


def swaps_between_threads(cell: Cell) -> Iterator[Swap]:
    """For each group, the first of the threads' collectives that ranks come to in different orders."""
    issued = {rank: _from_other_threads(seen.events) for rank, seen in cell.ranks.items() if not seen.overwritten}
    threaded = {rank for rank, events in issued.items() if len(events) and np.ptp(events["thread"])}
    if not threaded:
        return
    groups: dict[Hashable, dict[int, list[Call]]] = defaultdict(lambda: defaultdict(list))
    for rank, events in issued.items():
        for call in cell.calls(rank, events):
            group = call.group.members if call.is_launch else call.group_id
            groups[group][rank].append(call)
    for by_rank in groups.values():
        if swap := _first_swap(cell, _with_the_same_calls(by_rank, threaded)):
            yield swap


def _key(call: Call) -> Hashable:
    return call.signature, operands_of(call)


def _with_the_same_calls(by_rank: dict[int, list[Call]], threaded: set[int]) -> dict[int, list[Call]]:
    """The ranks that make the calls which all `threaded` ranks make, in whatever order. Empty if those disagree."""
    contents = {rank: frozenset(Counter(map(_key, calls)).items()) for rank, calls in by_rank.items()}
    expected = {contents[rank] for rank in threaded & contents.keys()}
    if len(expected) != 1:
        return {}
    # A pool may happen to run all of a rank's tasks on one thread. That rank shows an order too.
    return {rank: calls for rank, calls in by_rank.items() if contents[rank] in expected}


def _first_swap(cell: Cell, by_rank: dict[int, list[Call]]) -> Swap | None:
    for step in zip(*by_rank.values()):
        if differ(map(_key, step)):
            programs_differ = differ(call.signature for call in step)
            may_be_meant = programs_differ and not pairs_by_order(cell, step[0])
            return Swap(dict(zip(by_rank, step)), _key, may_be_meant)
    return None


def equal_from_several_threads(cell: Cell) -> list[Call]:
    """For each group, a collective that several threads of a rank issue alike, so that the trace shows no order."""
    found: dict[int, Call] = {}
    for rank, seen in cell.ranks.items():
        events = _from_other_threads(seen.events)
        first_threads: dict[tuple[int, int], int] = {}
        for row, (group, signature, thread) in enumerate(events[["group", "signature", "thread"]].tolist()):
            first_thread = first_threads.setdefault((group, signature), thread)
            if thread != first_thread and group not in found:
                found[group] = cell.call(rank, events[row])
    return list(found.values())


def _from_other_threads(events: Events) -> Events:
    rows = np.flatnonzero(has_flag(events, Flag.BACKGROUND) & (events["kind"] == Kind.COLLECTIVE))
    return events[rows[:_MOST_CALLS]]
