"""The first difference in each alignment, and the edit that would turn one side's calls into the other's.

Only the first edit counts: whatever follows it may be its effect, and the guard lets nothing follow.
"""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from allranks.diagnosis.divergence import insertions, swaps
from allranks.diagnosis.faults import Fault, minority
from allranks.diagnosis.pairing.alignment import Alignment, place_of
from allranks.diagnosis.pairing.callers import as_launched
from allranks.diagnosis.waiting.graph import WaitGraph
from allranks.ranges import alike
from allranks.trace.cell import Call
from allranks.trace.records import Kind


class Edit(enum.Enum):
    REPLACE = enum.auto()  # the same call, with other arguments or another program
    MOVE = enum.auto()  # the same calls in another order
    INSERT = enum.auto()  # one side makes a call that the other passes over
    APPEND = enum.auto()  # one side makes a call after the other has ended its cell
    UNKNOWN = enum.auto()  # it lies in records that the ring has overwritten


@dataclass(kw_only=True)
class Difference(Fault):
    edit: Edit
    sides: Sequence[Sequence[int]]  # the ranks in `calls`, grouped by what they agree on
    issuers: Sequence[int] = ()  # of an inserted or appended call, where the evidence says who they are
    tie: bool = False

    @property
    def pair(self) -> tuple[Call, Call]:
        """A call of the side that departs, and one of the largest other side."""
        odd = next(side for side in self.sides if not self.culprits or side[0] in self.culprits)
        usual = max((side for side in self.sides if side is not odd), key=len)
        return self.calls[odd[0]], self.calls[usual[0]]


def find_differences(graph: WaitGraph) -> list[Difference]:
    """At most one per group, and none that a rank came to only after an earlier one."""
    found = []
    for alignment in graph.alignments.values():
        candidates = [*_unequal(graph, alignment), *_swapped(alignment), *_appended(graph, alignment)]
        found += sorted(candidates, key=lambda difference: difference.position or 0)[:1]
    calls = sorted((call for difference in found for call in difference.calls.values()), key=lambda call: -call.start)
    first = {call.rank: call.start for call in calls}  # each on that rank's own clock
    earliest = [each for each in found if all(first[rank] == call.start for rank, call in each.calls.items())]
    return [*(earliest or found), *_across_groups(graph), *_across_threads(graph)]


def _unequal(graph: WaitGraph, alignment: Alignment) -> Iterator[Difference]:
    position = alignment.first_unequal_call
    unseen = alignment.first_unequal("chain") if alignment.common.start > 1 else None
    if unseen and (position is None or unseen <= position):
        yield _between(Edit.UNKNOWN, alignment.calls_at(unseen), key=lambda call: call.chain, group=alignment.group)
    elif position:
        difference = _compare(graph, alignment.calls_at(position), alignment)
        difference.group, difference.position = alignment.group, position
        yield difference


def _swapped(alignment: Alignment) -> Iterator[Difference]:
    swap = swaps.silent_swap(alignment)
    if swap and not swap.may_be_meant:
        yield _between(Edit.MOVE, swap.calls, swap.key, alignment.group, swap.position)


def _appended(graph: WaitGraph, alignment: Alignment) -> Iterator[Difference]:
    cell, leader = alignment.cell, max(alignment.tracks, key=alignment.reached)
    last = alignment.call(leader, alignment.reached(leader))
    behind = [rank for rank in alignment.members if alignment.reached(rank) < last.seq]
    ended = [rank for rank in behind if graph.has_finished(rank, last)]
    # A rank whose ring has wrapped may have made calls that it no longer shows.
    ended = [
        rank for rank in ended if rank in alignment.tracks or rank in cell.idle or not cell.ranks[rank].overwritten
    ]
    if ended:
        position = max(min(map(alignment.reached, ended)) + 1, alignment.tracks[leader].first)
        others = sorted(rank for rank in behind if alignment.reached(rank) < position)
        difference = unanswered(graph, alignment.calls_at(position), others)
        difference.group, difference.position = alignment.group, position
        yield difference


def _across_groups(graph: WaitGraph) -> Iterator[Difference]:
    """The same ranks that wait for each other under different barrier names or communicators."""
    for deadlock in graph.deadlocks:
        calls = deadlock.calls.values()
        groups = {call.group_id: call.group.members for call in calls}
        meetings = all(call.kind in (Kind.COLLECTIVE, Kind.BARRIER) for call in calls)
        if meetings and len(groups) > 1 and len(set(groups.values())) == 1:
            difference = _compare(graph, deadlock.calls, None)
            difference.waited = deadlock.waited
            yield difference


def _across_threads(graph: WaitGraph) -> Iterator[Difference]:
    for swap in swaps.between_threads(graph.cell):
        if not swap.may_be_meant:
            yield _between(Edit.MOVE, swap.calls, swap.key)


def _between(
    edit: Edit, calls: Mapping[int, Call], key: swaps.Key, group: int = 0, position: int | None = None
) -> Difference:
    sides = alike(calls, key)
    culprits = minority(sides)
    return Difference(
        edit=edit, calls=calls, sides=sides, culprits=culprits, tie=not culprits, group=group, position=position
    )


def unanswered(graph: WaitGraph, calls: Mapping[int, Call], others: Sequence[int]) -> Difference:
    """`calls` are made at a position that `others` have not reached, and some of those never will."""
    first, issuers = next(iter(calls.values())), tuple(sorted(calls))
    ended = {rank for rank in others if graph.has_finished(rank, first)}
    # A rank that waits elsewhere for those that have ended is let down by them too. Any other is on their side.
    let_down = graph.waiting_for(ended).keys()
    without = tuple(r for r in others if r in ended or (r not in let_down and graph.waits_for_a_peer(r)))
    lead = len(calls.keys() | let_down) - len(without)
    tie = lead == 0 and not _another_group_ran(graph, first)
    culprits = issuers if tie or lead < 0 else without
    return Difference(
        edit=Edit.APPEND,
        calls=calls,
        sides=[issuers, without],
        others=others,
        culprits=culprits,
        issuers=issuers,
        tie=tie,
    )


def _compare(graph: WaitGraph, calls: Mapping[int, Call], alignment: Alignment | None) -> Difference:
    """Calls that differ at one position."""
    calls = as_launched(graph.cell, calls)
    # An element type of 0 matches any, so such a rank joins the commonest type.
    elements = Counter(call.element for call in calls.values() if call.element)
    commonest = max(elements, key=elements.__getitem__, default=0)
    found = _between(Edit.REPLACE, calls, lambda call: (call.group_id, call.signature, call.element or commonest))
    if found.tie:  # on a mesh of several groups, the others break a tie within one
        odd_sides = [side for side in found.sides if not _another_group_ran(graph, calls[side[0]])]
        if len(odd_sides) == len(found.sides) - 1:
            found.culprits, found.tie = tuple(sorted(rank for side in odd_sides for rank in side)), False
    cell, (odd, usual) = graph.cell, found.pair
    same_program = odd.operation.program == usual.operation.program != 0 and odd.site.label == usual.site.label
    if swaps.is_swap(graph, alignment, odd, usual):
        found.edit = Edit.MOVE
    elif odd.frame and usual.frame and place_of(cell, odd.site) != place_of(cell, usual.site) and not same_program:
        extra = insertions.extra_calls(cell, alignment, odd, usual)
        if extra is None or len(extra) == 1:
            found.edit = Edit.INSERT
            if extra and len(found.sides) == 2:
                found.issuers = next(side for side in found.sides if extra[0].rank in side)
                found.culprits, found.site = found.culprits or tuple(found.issuers), extra[0].frame
        elif extra:
            found.edit = Edit.MOVE
    return found


def _another_group_ran(graph: WaitGraph, call: Call) -> bool:
    """Whether another part of the same mesh ran this program at this position, in full agreement."""
    groups = graph.groups_by_program(call.seq).get(call.operation.program, []) if call.operation.program else []
    return any(members.isdisjoint(call.group.members) for members in groups)
