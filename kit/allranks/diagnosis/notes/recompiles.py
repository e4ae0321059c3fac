"""Notes on functions that are compiled again and again, or again on some ranks only."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from allranks.diagnosis.faults import MOST_NOTES
from allranks.english import label
from allranks.trace.cell import Call, Cell, RankCell
from allranks.trace.entries import Frame, at_line
from allranks.trace.records import Flag, Kind
from allranks.trace.shapes import arrays_in
from allranks.trace.tables import bare_name

MANY = 5  # compilations of one function in a cell; a last short batch makes fewer
_MOST_BUCKETS = 16
_PADDED_TO = 4  # lengths that are all multiples of this much, or more, were chosen and did not just occur
_CONTROL_FLOW = ("scan", "while", "cond")  # JAX's own, but outside jit they compile the user's body


class _Function(NamedTuple):
    name: str
    place: Frame | None  # tells apart those of one name, such as lambdas


def notes(cell: Cell) -> Iterator[str]:
    repeated: dict[_Function, dict[int, list[Call]]] = defaultdict(dict)
    for rank, seen in cell.ranks.items():
        for function, compiles in _compiles(cell, seen).items():
            if len(compiles) >= MANY and not _are_buckets(cell, compiles):
                repeated[function][rank] = compiles
    longest = {function: max(by_rank.values(), key=len) for function, by_rank in repeated.items()}
    for function in sorted(longest, key=lambda function: -len(longest[function]))[:MOST_NOTES]:
        compiles, ranks = longest[function], repeated[function].keys()
        who = "JAX" if ranks == cell.ranks.keys() else label(ranks).capitalize()
        bound = "up to " if any(len(own) < len(compiles) for own in repeated[function].values()) else ""
        yield f"{who} compiled {function.name} {bound}{len(compiles):,} times{_explanation(compiles)}"
    yield from _lone_recompiles(cell, {function.name for function in repeated})


def _compiles(cell: Cell, seen: RankCell) -> dict[_Function, list[Call]]:
    """Those that the user can do something about."""
    found = defaultdict(list)
    for event in seen.events[seen.events["kind"] == Kind.COMPILE]:
        operation = cell.tables.operations.get(int(event["operation"]))
        if operation is None:
            continue
        # Older traces have no `definition`. There only a reason shows that it is the same function.
        if operation.definition or (operation.user and operation.reason):
            found[_Function(operation.name, operation.definition)].append(cell.call(seen.rank, event))
        elif operation.name in _CONTROL_FLOW and (call := cell.call(seen.rank, event)).frame:
            found[_Function(operation.name, call.frame)].append(call)
    return found


def _are_buckets(cell: Cell, compiles: list[Call]) -> bool:
    """Whether the program keeps to a small set of arguments, as the note would advise."""
    reasons = [call.operation.reason for call in compiles[1:]]
    if len(compiles) > _MOST_BUCKETS or not all(" and is now " in reason for reason in reasons):
        return False
    paddings = [_padding(reason) for reason in reasons]
    is_padded = all(paddings) and math.gcd(*paddings) >= _PADDED_TO
    return is_padded or _has_settled(cell, compiles)


def _padding(reason: str) -> int:
    """The greatest number that divides all dimensions that changed. 0 if none did."""
    lengths: list[int] = []
    for old, new in re.findall(r" was (\S+) and is now (\S+)", reason):
        for (_, before), (_, after) in zip(arrays_in(old), arrays_in(new)):
            lengths += [length for pair in zip(before, after) if pair[0] != pair[1] for length in pair]
    return math.gcd(*lengths)


def _has_settled(cell: Cell, compiles: list[Call]) -> bool:
    """Whether most launches came after the last compilation. Only programs that communicate leave such records."""
    last = compiles[-1]
    name = bare_name(last.operation.name)
    keys = [key for key, operation in cell.tables.operations.items() if bare_name(operation.name) == name]
    events = cell.ranks[last.rank].events
    starts = events["start"][np.isin(events["operation"], keys) & (events["flags"] & Flag.LAUNCH > 0)]
    return 2 * len(starts[starts > last.start]) > len(starts)


def _explanation(compiles: list[Call]) -> str:
    """The latest example of the most frequent reason, and its remedy."""
    causes = ["new" if call.operation.is_new else call.operation.reason.partition(" was ")[0] for call in compiles]
    cause = Counter(causes[1:]).most_common(1)[0][0]
    call = dict(zip(causes, compiles))[cause]
    where, reason = at_line(call.frame), call.operation.reason
    if not (call.operation.definition or call.operation.user):
        return f"{where}. Outside jit, it is compiled for each new body function and each new shape. Put it under jit."
    if call.operation.is_new:
        return (
            f"{where}, because it is a new function each time. "
            "Define it once, outside the loop, and pass what varies as an argument."
        )
    if not reason:
        return f"{where}, though its arguments look the same. JAX_EXPLAIN_CACHE_MISSES=1 makes JAX say why."
    if reason.startswith("static"):
        return f"{where}: {reason}. Each new static value is compiled anew: keep to a few, or make it an ordinary one."
    return (
        f"{where}: {reason}. Each new shape, dtype or sharding is compiled anew. "
        "If new ones keep coming, keep to a fixed set, as by padding."
    )


def _lone_recompiles(cell: Cell, noted: set[str]) -> Iterator[str]:
    """A function that some ranks compiled again, and others that run it did not."""
    if not any(operation.reason and operation.user for operation in cell.tables.operations.values()):
        return
    reasons: dict[tuple[str, str], set[int]] = defaultdict(set)
    again: dict[str, set[int]] = defaultdict(set)
    users: dict[str, set[int]] = defaultdict(set)
    read = {rank for rank, seen in cell.ranks.items() if not seen.unread}
    for rank, seen in cell.ranks.items():
        compiles = seen.events[seen.events["kind"] == Kind.COMPILE]
        for row in np.unique(compiles["operation"], return_index=True)[1]:
            call = cell.call(rank, compiles[row])
            name = call.operation.name
            if call.group_id:
                users[name] |= call.group.members
            else:  # an earlier cell may have compiled it on any rank
                users[name] |= {rank} if cell.is_whole_program else read
            if call.operation.reason and call.operation.user:
                reasons[name, call.operation.reason].add(rank)
                again[name].add(rank)
    lone = [(name, why) for name, why in reasons if (read & users[name]) - again[name] and name not in noted]
    for name, why in sorted(lone)[:MOST_NOTES]:
        yield f"Only {label(reasons[name, why])} compiled {name} again: {why}."
