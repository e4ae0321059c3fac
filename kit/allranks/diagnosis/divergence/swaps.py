"""Whether ranks make the same calls in another order."""

from __future__ import annotations

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from allranks.diagnosis.pairing.alignment import Alignment, locate, place_of
from allranks.diagnosis.pairing.callers import without_callers
from allranks.diagnosis.pairing.threads import pairs_by_order
from allranks.diagnosis.waiting.graph import WaitGraph
from allranks.ranges import alike
from allranks.trace.cell import Call, Cell
from allranks.trace.records import Flag, Kind
from allranks.trace.tables import Collective, Site

Key = Callable[[Call], Hashable]


class Swap(NamedTuple):
    calls: dict[int, Call]
    key: Key  # what differs between them
    may_be_meant: bool
    position: int | None = None


def is_swap(graph: WaitGraph, alignment: Alignment | None, a: Call, b: Call) -> bool:
    """For two calls that differ: by what the ranks did next or, as the guard stops them, by what they planned."""
    if alignment:
        shorter, longer = sorted((a, b), key=lambda call: alignment.reached(call.rank))
        stop = alignment.reached(shorter.rank) + 1
        tracks = alignment.tracks[a.rank], alignment.tracks[b.rank]
        ours, theirs = (list(zip(t.column("signature", a.seq, stop), t.column("element", a.seq, stop))) for t in tracks)
        # In a loop, one skipped call also looks like a swap at first. But it leaves its rank a call short.
        skipped = alignment.reached(longer.rank) >= stop and graph.has_finished(shorter.rank, shorter)
        length = 0 if skipped else _permuted_length(ours, theirs)
        if length and (ours[length : length + 1] == theirs[length : length + 1] or Counter(ours) == Counter(theirs)):
            return True
    for whole in (False, True):  # calls of equal size may have passed before the swap showed
        plans = [list(map(_what, planned(graph.cell, call, whole=whole))) for call in (a, b)]
        if plans[0] != plans[1] and Counter(plans[0]) == Counter(plans[1]):
            return True
    return False


def planned(cell: Cell, call: Call, *, whole: bool = False) -> Sequence[Collective | Site]:
    """The collectives of the program that a call launches, or those of the program that it is part of, from it on."""
    if call.flags & Flag.LAUNCH:
        return call.operation.collectives
    ids = next((plan.sites for plan in reversed(cell.ranks[call.rank].plans) if call.site_id in plan.sites), ())
    start = 0 if whole or not ids else ids.index(call.site_id)
    return [cell.tables.sites[key] for key in ids[start:] if key in cell.tables.sites]


def _what(step: Collective | Site) -> tuple[str, ...]:
    return (step.kind, step.shape, step.reduction) if isinstance(step, Collective) else (step.call, step.shape)


def _permuted_length(ours: Sequence[Hashable], theirs: Sequence[Hashable]) -> int:
    """The length of the shortest beginning in which both hold the same items; 0 where there is none."""
    balance: Counter[Hashable] = Counter()
    for length, items in enumerate(zip(ours, theirs), 1):
        for item, step in zip(items, (1, -1)):
            balance[item] += step
            if not balance[item]:
                del balance[item]
        if not balance:
            return length
    return 0


def silent_swap(alignment: Alignment) -> Swap | None:
    """Calls that match one by one, but whose lines or operands come in another order. Nothing fails: the sums mix."""
    cell, start = alignment.cell, alignment.common.start
    stop = min(alignment.common.stop, alignment.first_unequal_call or alignment.common.stop)
    if start >= stop or not (cell.is_final or all(seen.returned or seen.death for seen in cell.ranks.values())):
        return None
    usual, *others = classes = sorted(alignment.classes(("site",), start, stop), key=len, reverse=True)
    if not others:
        return None
    keys: list[Key] = [
        lambda call: place_of(cell, call.site)[:1],
        lambda call: place_of(cell, without_callers(cell, call)),
        _operands,
        lambda call: call.site.shape,
    ]
    for key in keys:
        theirs = _steps(alignment, usual[0], key, start, stop)
        firsts = (_first_swapped(_steps(alignment, ranks[0], key, start, stop), theirs, key) for ranks in others[:64])
        index = min((index for indices in firsts for index in indices), default=None)
        if index is not None:
            calls = alignment.calls_at(start + index)
            meant = _take_turns(alignment, calls, key, classes) or (key is _operands and _shuffle_data(cell, calls))
            return Swap(calls, key, meant, start + index)
    return None


def _operands(call: Call) -> tuple[str, ...]:
    return call.site.operands if any(call.site.operands) else ()


def _steps(alignment: Alignment, rank: int, key: Key, start: int, stop: int) -> list[tuple[int, Hashable]]:
    sites, signatures = (alignment.tracks[rank].column(name, start, stop).tolist() for name in ("site", "signature"))
    examples = {site: position for position, site in enumerate(sites, start)}
    keys: dict[int, Hashable] = {}
    for site, position in examples.items():
        call = alignment.call(rank, position)
        # A thread's stack says nothing of the order, and MPI's barriers have no data to mix.
        is_barrier = not call.flags & Flag.LAUNCH and call.operation.name.lower().endswith("barrier")
        keys[site] = () if is_barrier or call.flags & Flag.BACKGROUND else key(call)
    return [(signature, keys[site]) for signature, site in zip(signatures, sites)]


def _first_swapped(ours: list[tuple[int, Hashable]], theirs: list[tuple[int, Hashable]], key: Key) -> Iterator[int]:
    # A line that only one side uses, such as a root's, is legal and says nothing about order.
    shared = {step for step in set(ours) & set(theirs) if step[1]}
    unequal = [index for index, (a, b) in enumerate(zip(ours, theirs)) if a != b]
    apart = [index for index in unequal if ours[index] in shared and theirs[index] in shared]
    if _permuted_length([ours[index] for index in apart], [theirs[index] for index in apart]):
        yield apart[0]
    for index in unequal if key is _operands else ():  # or within one launch
        a, b = ours[index][1], theirs[index][1]
        if isinstance(a, tuple) and isinstance(b, tuple) and all(a) and sorted(a) == sorted(b):
            yield index


def _take_turns(alignment: Alignment, calls: dict[int, Call], key: Key, classes: list[list[int]]) -> bool:
    """A correct idiom: each rank in turn contributes its data, while the others pass zeros."""
    call = next(iter(calls.values()))
    versions = set(map(key, alignment.calls_from(call.rank, call.seq, len(calls))))
    return len(classes) == len(calls) > 2 and len(versions) == len(alike(calls, key)) == 2


def _shuffle_data(cell: Cell, calls: dict[int, Call]) -> bool:
    """Another: each rank takes the items of a list in an order of its own, or picks its operand on the spot."""
    call = next(iter(calls.values()))
    nodes = locate(cell, call.frame).expressions() if call.frame else []
    stores = (node.slice for node in nodes if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store))
    if any(isinstance(index, ast.Name) for index in stores):  # a result that is stored by key must be that key's
        return False
    if any(isinstance(node, ast.IfExp) for node in nodes) and not any("[" in name for name in call.site.operands):
        return True
    return len({re.sub(r"\[\d+\]", "[]", str(other.site.operands)) for other in calls.values()}) == 1


def between_threads(cell: Cell) -> Iterator[Swap]:
    """Collectives that several threads of a rank issue in one group, and that ranks come to in different orders."""
    issued = {rank: _from_other_threads(seen.events) for rank, seen in cell.ranks.items() if not seen.overwritten}
    threaded = {rank for rank, events in issued.items() if len(events) and np.ptp(events["thread"])}
    if not threaded:
        return
    groups: dict[Hashable, dict[int, list[Call]]] = defaultdict(lambda: defaultdict(list))
    for rank, events in issued.items():
        for call in (cell.call(rank, event) for event in events):
            groups[call.group.members if call.flags & Flag.LAUNCH else call.group_id][rank].append(call)

    def key(call: Call) -> Hashable:
        return call.signature, _operands(call)

    for by_rank in groups.values():
        contents = {rank: frozenset(Counter(map(key, own)).items()) for rank, own in by_rank.items()}
        expected = {contents[rank] for rank in threaded & contents.keys()}
        if len(expected) != 1:
            continue
        # A pool may happen to run all of a rank's tasks on one thread. That rank shows an order too.
        compared = {rank: own for rank, own in by_rank.items() if contents[rank] in expected}
        steps = (dict(zip(compared, step)) for step in zip(*compared.values()))
        if calls := next((step for step in steps if len(alike(step, key)) > 1), None):
            call = next(iter(calls.values()))
            programs_differ = len(alike(calls, lambda call: call.signature)) > 1
            yield Swap(calls, key, may_be_meant=programs_differ and not pairs_by_order(cell, call))


def equal_from_several_threads(cell: Cell) -> Iterator[Call]:
    """For each group, a collective that several threads of a rank issue alike, so that the trace shows no order."""
    found: dict[int, Call] = {}
    for rank, seen in cell.ranks.items():
        events = _from_other_threads(seen.events)
        first_thread: dict[tuple[int, int], int] = {}
        for row, (group, signature, thread) in enumerate(events[["group", "signature", "thread"]].tolist()):
            if first_thread.setdefault((group, signature), thread) != thread and group not in found:
                found[group] = cell.call(rank, events[row])
    return iter(found.values())


def _from_other_threads(events: np.ndarray) -> np.ndarray:
    rows = np.flatnonzero((events["flags"] & Flag.BACKGROUND > 0) & (events["kind"] == Kind.COLLECTIVE))
    return events[rows[:1000]]
