"""Of two sides that came by different stacks, tell which has a call that the other lacks."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable
from typing import NamedTuple

from allranks.diagnosis.forks import Place, shared_depth, source_of
from allranks.diagnosis.pairing.alignment import Alignment, locate, place_of, users_place_of
from allranks.source.branches import Arm, are_chosen_by_turn, arms, comes_later, have_one_destination
from allranks.source.structure import LOOPS, Position
from allranks.trace.cell import Call, Cell
from allranks.trace.entries.base import Frame
from allranks.trace.stacks import plain_function


class _Branch(NamedTuple):
    """A call, and where its stack stands in the outermost function in which it leaves the other's."""

    call: Call
    position: Position
    callees: list[str]  # the functions from there on, outermost first


class Slip(NamedTuple):
    """A call that paired with another by mistake, without any error."""

    extra: Call  # by a stack that the other rank never has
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

    depth = shared_depth([place_of(cell, a.site), place_of(cell, b.site)])
    branches = _branches(cell, a, b, depth)
    if branches and (both := arms(branches[0].position, branches[1].position)):
        if extra := _made_later_in_the_other_arm(a, b, *both):
            return extra
        if _is_one_operation(a, b) or branches[0].callees[:1] == branches[1].callees[:1]:
            return []
    if alignment and _have_roles(alignment, a, b):
        return []
    shared = [locate(cell, frame) for frame in a.site.stack[::-1][:depth]]
    if branches is None:
        are_alternatives = _calls_one_or_the_other(shared) or _is_root_and_member(a, b)
        return [] if _is_one_operation(a, b) and are_alternatives else None
    if extra_call := _by_order_of_lines(alignment, shared, *branches):
        return [extra_call]
    return None


def stand_in_for_each_other(alignment: Alignment, a: Call, b: Call) -> bool:
    """Whether two stacks are two ways to one call, which both ranks take by turns, as with data or else with zeros."""
    cell, start, stop = alignment.cell, alignment.common.start, alignment.common.stop
    for call, other in ((a, b), (b, a)):
        if alignment.place(other) not in alignment.places(call.rank, start, stop):
            return False
    direct, longer = sorted([place_of(cell, a.site), place_of(cell, b.site)], key=len)
    if set(direct) < set(longer):  # one has come through a wrapper, or has tried again
        return True
    branches = _branches(cell, a, b, shared_depth([direct, longer]))
    if branches is None:
        return False
    ours, theirs = branches[0].position, branches[1].position
    if (both := arms(ours, theirs)) and _made_later_in_the_other_arm(a, b, *both):
        return False
    return have_one_destination(ours, theirs) or are_chosen_by_turn(ours, theirs)


def _branches(cell: Cell, a: Call, b: Call, depth: int) -> tuple[_Branch, _Branch] | None:
    """Where two stacks diverge within one function. None if one statement has called a different function on each."""
    ours, theirs = a.site.stack[::-1][depth:], b.site.stack[::-1][depth:]
    if not ours or not theirs or _function_of(ours[0]) != _function_of(theirs[0]):
        return None
    sources = cell.tables.sources
    text = max(source_of(ours[0], sources), source_of(theirs[0], sources), key=len)  # one may have only an outline
    x, y = Position(text, ours[0].line), Position(text, theirs[0].line)
    if x.scope is not y.scope:
        return None
    our_callees = [plain_function(frame) for frame in ours[1:]]
    their_callees = [plain_function(frame) for frame in theirs[1:]]
    return _Branch(a, x, our_callees), _Branch(b, y, their_callees)


def _function_of(frame: Frame) -> tuple[str, str]:
    return frame.file_name, frame.function


def _made_later_in_the_other_arm(a: Call, b: Call, ours: Arm, theirs: Arm) -> list[Call]:
    """Those of two calls after which their arm goes on to the other's call."""
    for exactly in (True, False):
        extra = []
        if comes_later(ours, theirs, exactly=exactly):
            extra.append(a)
        if comes_later(theirs, ours, exactly=exactly):
            extra.append(b)
        if extra:
            return extra
    return []


def _is_one_operation(a: Call, b: Call) -> bool:
    """Whether two calls are of one MPI function, or launch one program."""
    if a.is_launch or b.is_launch:
        return a.operation.program == b.operation.program and a.site.label == b.site.label
    return a.operation.name == b.operation.name


def _calls_one_or_the_other(shared: list[Position]) -> bool:
    """Whether the last of these lines chooses between two functions. In a loop, as over callbacks, it may call both."""
    if not shared or not shared[-1].statements:
        return False
    kinds = set(map(type, shared[-1].expressions()))
    if ast.comprehension in kinds:
        return False
    return ast.IfExp in kinds or not any(caller.around(*LOOPS) for caller in shared)


def _is_root_and_member(a: Call, b: Call) -> bool:
    """Whether they are the two ends of one rooted call, which come by different stacks as a matter of course."""
    return a.peer == b.peer and a.peer in (a.rank, b.rank)


def _have_roles(alignment: Alignment, a: Call, b: Call) -> bool:
    """Whether two stacks have met before, and neither rank has ever had the other's."""
    start = max(alignment.tracks[a.rank].first, alignment.tracks[b.rank].first)
    ours, theirs = alignment.places(a.rank, start, a.seq), alignment.places(b.rank, start, b.seq)
    our_place, their_place = alignment.place(a), alignment.place(b)
    return (our_place, their_place) in zip(ours, theirs) and our_place not in theirs and their_place not in ours


def _by_order_of_lines(alignment: Alignment | None, shared: list[Position], a: _Branch, b: _Branch) -> Call | None:
    """Of two lines that run one after the other, the call that one side has passed over."""

    def order(branch: _Branch) -> tuple[bool, int]:
        # A rank that leaves a `with` is shown at its first line.
        return "__exit__" in branch.callees, branch.position.line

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
    # So is the call in an inner loop, which may go on for longer on one side.
    if early.position.around(*LOOPS) - late.position.around(*LOOPS):
        return early.call
    if late.position.around(*LOOPS) - early.position.around(*LOOPS) or _is_new(alignment, late.call):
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
    if not early.position.statements:  # without the source, a line that ran before is the only sign of a loop
        return not _is_new(alignment, early.call)
    # A rank that is back at a line after others shows a loop which is in compiled code, or in a frame that is not kept.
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
    start = max(alignment.tracks[rank].first for rank in ranks)
    for view in (users_place_of, place_of):
        places = {rank: alignment.places(rank, start, position + 1, view) for rank in ranks}
        if found := _first_extra(places, position - start):
            index, rank, other = found
            return Slip(alignment.call(rank, start + index), alignment.call(other, start + index))
    return None


class _Extra(NamedTuple):
    offset: int
    rank: int
    other: int


def _first_extra(places: dict[int, list[Place]], count: int) -> _Extra | None:
    """The first of `count` places that only one of two ranks has, and after which that rank is one behind."""
    a, b = places
    shared = set(places[a]) & set(places[b])
    for index in range(min(len(places[a]), len(places[b]), count)):
        for rank, other in ((a, b), (b, a)):
            place = places[rank][index]
            if place and place not in shared and places[rank][index + 1 : index + 2] == [places[other][index]]:
                return _Extra(index, rank, other)
    return None
