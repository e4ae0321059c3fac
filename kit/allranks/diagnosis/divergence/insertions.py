"""Of two sides at different lines, tell which has a call that the other lacks."""

from __future__ import annotations

import ast
import itertools

from allranks.diagnosis.pairing.alignment import Alignment, locate
from allranks.source.structure import LOOPS, Position, arms, comes_later
from allranks.trace.cell import Call, Cell
from allranks.trace.records import Flag


def extra_calls(cell: Cell, alignment: Alignment | None, a: Call, b: Call) -> list[Call] | None:
    """Those of the two that the other side has not made yet, though it belongs before that side's own.

    So one call is an insertion, both are a swap, and neither means that they stand for each other.
    None where nothing tells.
    """
    ahead = [call for call, other in ((a, b), (b, a)) if alignment and _goes_on_with(alignment, call, other)]
    if len(ahead) == 1:
        return ahead
    frames = list(zip(a.site.frames[::-1], b.site.frames[::-1]))
    stacks = [(locate(cell, x), locate(cell, y)) for x, y in frames]
    depth = next((i for i, (x, y) in enumerate(stacks) if x.scope is not y.scope or x.line != y.line), None)
    if depth is None or frames[depth][0].file != frames[depth][1].file:
        return None
    x, y = stacks[depth]
    same_mpi_call = a.operation.name == b.operation.name and not a.flags & Flag.LAUNCH
    if x.scope is not y.scope:  # one statement has called a different function on each side
        return [] if same_mpi_call else None
    if both := arms(x, y):
        for exactly in (True, False):
            later = (
                comes_later(x, both[0], y, both[1], exactly=exactly),
                comes_later(y, both[1], x, both[0], exactly=exactly),
            )
            if any(later):
                return [call for call, is_extra in zip((a, b), later) if is_extra]
        if same_mpi_call or len(a.site.frames) == len(b.site.frames) == depth + 1:
            return []

    def order(pair: tuple[Call, Position]) -> tuple[bool, int]:
        # A rank that leaves a `with` is shown at its first line.
        return "__exit__" in [frame.function for frame in pair[0].site.frames[: -depth - 1]], pair[1].line

    (first, early), (second, late) = sorted([(a, x), (b, y)], key=order)
    # The side at the later line has passed the earlier one without its call, unless a loop has come round.
    in_a_loop = any(outer.around(*LOOPS) for outer, _ in stacks[:depth]) or early.around(*LOOPS) & late.around(*LOOPS)
    if not (in_a_loop or _has_come_round(alignment, first)) or _is_new(alignment, first):
        return [first]
    conditions = len(early.around(ast.If)) - len(late.around(ast.If))
    if conditions:
        return [first if conditions > 0 else second]
    if early.around(*LOOPS) - late.around(*LOOPS):
        return [first]
    if _is_new(alignment, second):
        return [second]
    return [call for call, other in ((a, b), (b, a)) if _used_to_precede(alignment, call, other)][:1] or None


def _goes_on_with(alignment: Alignment, call: Call, other: Call) -> bool:
    following = alignment.calls_from(call.rank, call.seq + 1, 1)
    return any(c.signature == other.signature and alignment.place(c) == alignment.place(other) for c in following)


def _is_new(alignment: Alignment | None, call: Call) -> bool:
    return alignment is not None and alignment.place(call) not in alignment.places(call.rank, 1, call.seq)


def _has_come_round(alignment: Alignment | None, call: Call) -> bool:
    """Whether a rank is back at a line after others. That shows a loop which is in a library, and not in the source."""
    if alignment is None:
        return False
    *earlier, here = (place for place, _ in itertools.groupby(alignment.places(call.rank, 1, call.seq + 1)))
    return here in earlier


def _used_to_precede(alignment: Alignment | None, call: Call, other: Call) -> bool:
    """Whether an earlier pass of a loop went from the last common call to `call`, and then to `other`."""
    if alignment is None:
        return False
    places = alignment.places(call.rank, 1, call.seq + 1)
    steps = [*places[-2:], alignment.place(other)]
    return any(places[index : index + 3] == steps for index in range(len(places) - 2))


def earlier_slip(alignment: Alignment, ranks: tuple[int, int], position: int) -> tuple[Call, Call] | None:
    """An extra call that looks like the next regular one pairs with it silently, and is missed only at `position`.

    Returns such a call, from a line that the other rank never runs, and the call that it met.
    """
    start = max(alignment.tracks[rank].first for rank in ranks)
    places = [alignment.places(rank, start, position + 1) for rank in ranks]
    shared = set(places[0]) & set(places[1])
    for index, pair in enumerate(list(zip(*places))[: position - start]):
        for side, other in ((0, 1), (1, 0)):
            # The side with the extra call is then one behind: it comes to the other's line next.
            if pair[side] and pair[side] not in shared and places[side][index + 1 : index + 2] == [pair[other]]:
                return alignment.call(ranks[side], start + index), alignment.call(ranks[other], start + index)
    return None
