"""Of two sides at different lines, tell which has a call that the other lacks."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable
from typing import NamedTuple

from allranks.diagnosis.pairing.alignment import Alignment, locate
from allranks.source.branches import arms, comes_later
from allranks.source.structure import LOOPS, Position
from allranks.trace.cell import Call, Cell


class _Branch(NamedTuple):
    """A call, and where its stack stands in the outermost function in which it leaves the other's."""

    call: Call
    position: Position


class Slip(NamedTuple):
    """A call that paired with another by mistake, without any error."""

    extra: Call  # from a line that the other rank never runs
    met: Call


def extra_calls(cell: Cell, alignment: Alignment | None, a: Call, b: Call) -> list[Call] | None:
    """Those of two calls that the other side has not made yet, though they belong before that side's own.

    So one call is an insertion, both are a swap, and neither means that they stand for each other.
    None where nothing tells. What the ranks did next decides, or else the source, or else what they did before.
    """
    if alignment:
        ahead = _those_that(_goes_on_with, alignment, a, b)
        if len(ahead) == 1:
            return ahead

    shared: list[Position] = []  # the callers that both have, outermost first
    for ours, theirs in zip(reversed(a.site.frames), reversed(b.site.frames)):
        x, y = locate(cell, ours), locate(cell, theirs)
        if x.scope is y.scope and x.line == y.line:
            shared.append(x)
        elif ours.file == theirs.file:
            return _by_source(alignment, shared, _Branch(a, x), _Branch(b, y))
        else:
            break
    return None


def _by_source(alignment: Alignment | None, shared: list[Position], a: _Branch, b: _Branch) -> list[Call] | None:
    same_mpi_call = a.call.operation.name == b.call.operation.name and not a.call.is_launch
    if a.position.scope is not b.position.scope:  # one statement has called a different function on each side
        return [] if same_mpi_call else None
    if both := arms(a.position, b.position):
        ours, theirs = both
        for exactly in (True, False):
            extra = []
            if comes_later(ours, theirs, exactly=exactly):
                extra.append(a.call)
            if comes_later(theirs, ours, exactly=exactly):
                extra.append(b.call)
            if extra:
                return extra
        are_right_in_the_arms = len(a.call.site.frames) == len(b.call.site.frames) == len(shared) + 1
        if same_mpi_call or are_right_in_the_arms:
            return []
    if extra_call := _by_order_of_lines(alignment, shared, a, b):
        return [extra_call]
    return None


def _by_order_of_lines(alignment: Alignment | None, shared: list[Position], a: _Branch, b: _Branch) -> Call | None:
    """Of two lines that run one after the other, the call that one side has passed over."""

    def order(branch: _Branch) -> tuple[bool, int]:
        # A rank that leaves a `with` is shown at its first line.
        callees = branch.call.site.frames[: -len(shared) - 1]
        return any(frame.function == "__exit__" for frame in callees), branch.position.line

    early, late = sorted([a, b], key=order)
    # The side at the later line has passed the earlier one without its call, unless a loop has come round.
    if not _may_have_come_round(alignment, shared, early, late) or _is_new(alignment, early.call):
        return early.call
    # The call under more conditions is the likelier to be left out.
    early_conditions = len(early.position.around(ast.If))
    late_conditions = len(late.position.around(ast.If))
    if early_conditions > late_conditions:
        return early.call
    if early_conditions < late_conditions:
        return late.call
    if early.position.around(*LOOPS) - late.position.around(*LOOPS):
        return early.call
    if _is_new(alignment, late.call):
        return late.call
    if alignment and (usually_first := _those_that(_used_to_precede, alignment, a.call, b.call)):
        return usually_first[0]
    return None


def _may_have_come_round(alignment: Alignment | None, shared: list[Position], early: _Branch, late: _Branch) -> bool:
    if any(caller.around(*LOOPS) for caller in shared):
        return True
    if early.position.around(*LOOPS) & late.position.around(*LOOPS):
        return True
    if alignment is None:
        return False
    # A rank that is back at a line after others shows a loop which is in a library, and not in the source.
    places = alignment.places(early.call.rank, 1, early.call.seq + 1)
    *earlier, here = (place for place, _ in itertools.groupby(places))
    return here in earlier


def _those_that(test: Callable[[Alignment, Call, Call], bool], alignment: Alignment, a: Call, b: Call) -> list[Call]:
    """Those of two calls for which a test against the other holds."""
    found = []
    if test(alignment, a, b):
        found.append(a)
    if test(alignment, b, a):
        found.append(b)
    return found


def _goes_on_with(alignment: Alignment, call: Call, other: Call) -> bool:
    """Whether the rank's next call is the one that the other side makes here."""
    for following in alignment.calls_from(call.rank, call.seq + 1, 1):
        if following.signature == other.signature and alignment.place(following) == alignment.place(other):
            return True
    return False


def _is_new(alignment: Alignment | None, call: Call) -> bool:
    """Whether the rank is known to come to this line for the first time."""
    if alignment is None:
        return False
    return alignment.place(call) not in alignment.places(call.rank, 1, call.seq)


def _used_to_precede(alignment: Alignment, call: Call, other: Call) -> bool:
    """Whether an earlier pass of a loop went from the last common call to `call`, and then to `other`."""
    places = alignment.places(call.rank, 1, call.seq + 1)
    steps = [*places[-2:], alignment.place(other)]
    return any(places[index : index + 3] == steps for index in range(len(places) - 2))


def earlier_slip(alignment: Alignment, ranks: tuple[int, int], position: int) -> Slip | None:
    """Find where one of two ranks made an extra call before `position`.

    An extra call that looks like the next regular one pairs with it silently, and is missed only at `position`.
    """
    a, b = ranks
    start = max(alignment.tracks[a].first, alignment.tracks[b].first)
    places = {rank: alignment.places(rank, start, position + 1) for rank in ranks}
    shared = set(places[a]) & set(places[b])
    for index in range(min(len(places[a]), len(places[b]), position - start)):
        for rank, other in ((a, b), (b, a)):
            place = places[rank][index]
            if not place or place in shared:
                continue
            # The side with the extra call is then one behind: it comes to the other's line next.
            if places[rank][index + 1 : index + 2] == [places[other][index]]:
                return Slip(alignment.call(rank, start + index), alignment.call(other, start + index))
    return None
