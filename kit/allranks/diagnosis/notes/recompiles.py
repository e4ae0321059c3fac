"""Notes on functions that are compiled again and again, or again on some ranks only."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import MOST_NOTES
from allranks.english import label
from allranks.trace.cell import Call, Cell, RankCell
from allranks.trace.entries.base import Frame, at_line
from allranks.trace.masks import first_of_each, has_flag
from allranks.trace.records import Flag, Kind
from allranks.trace.shapes import arrays_in
from allranks.trace.tables import Operation, bare_name

MANY = 5  # compilations of one function in a cell; a last short batch makes fewer
_MOST_BUCKETS = 16
_PADDED_TO = 4  # lengths that are all multiples of this much, or more, were chosen and did not just occur
_CONTROL_FLOW = ("scan", "while", "cond")  # JAX's own, but outside jit they compile the user's body


class _Function(NamedTuple):
    name: str
    place: Frame | None  # tells apart those of one name, such as lambdas


def recompiles(evidence: Evidence) -> Iterator[str]:
    cell = evidence.cell
    repeated: dict[_Function, dict[int, list[Call]]] = defaultdict(dict)
    for rank, seen in cell.ranks.items():
        for function, compiles in _compiles(cell, seen).items():
            if len(compiles) >= MANY and not _are_buckets(cell, compiles):
                repeated[function][rank] = compiles
    most_compiled = sorted(repeated, key=lambda function: -max(map(len, repeated[function].values())))
    for function in most_compiled[:MOST_NOTES]:
        yield _note(cell, function.name, repeated[function])
    yield from _lone_recompiles(cell, noted={function.name for function in repeated})


def _note(cell: Cell, name: str, by_rank: dict[int, list[Call]]) -> str:
    most = max(by_rank.values(), key=len)
    who = "JAX"
    if by_rank.keys() != cell.ranks.keys():
        who = label(by_rank).capitalize()
    times = f"{len(most):,} times"
    if any(len(own) < len(most) for own in by_rank.values()):
        times = f"up to {times}"
    return f"{who} compiled {name} {times}{_explanation(most)}"


def _compiles(cell: Cell, seen: RankCell) -> dict[_Function, list[Call]]:
    """A rank's compilations that the user can do something about."""
    found = defaultdict(list)
    for event in seen.events[seen.events["kind"] == Kind.COMPILE]:
        operation = cell.tables.operations.get(int(event["operation"]))
        if operation is None:
            continue
        # Older traces have no `definition`. There only a reason shows that it is the same function.
        if operation.definition or _is_users_recompile(operation):
            found[_Function(operation.name, operation.definition)].append(cell.call(seen.rank, event))
        elif operation.name in _CONTROL_FLOW:
            call = cell.call(seen.rank, event)
            if call.frame:
                found[_Function(operation.name, call.frame)].append(call)
    return found


def _are_buckets(cell: Cell, compiles: list[Call]) -> bool:
    """Whether the program keeps to a small set of arguments, as the note would advise."""
    if len(compiles) > _MOST_BUCKETS:
        return False
    paddings = []
    for call in compiles[1:]:
        if " and is now " not in call.operation.reason:
            return False
        paddings.append(_padding(call.operation.reason))
    if all(paddings) and math.gcd(*paddings) >= _PADDED_TO:
        return True
    return _has_settled(cell, compiles)


def _padding(reason: str) -> int:
    """The greatest number that divides all dimensions that changed. 0 if none did."""
    lengths: list[int] = []
    for old, new in re.findall(r" was (\S+) and is now (\S+)", reason):
        for (_, before), (_, after) in zip(arrays_in(old), arrays_in(new)):
            for old_length, new_length in zip(before, after):
                if old_length != new_length:
                    lengths += [old_length, new_length]
    return math.gcd(*lengths)


def _has_settled(cell: Cell, compiles: list[Call]) -> bool:
    """Whether most launches came after the last compilation. Only programs that communicate leave such records."""
    last = compiles[-1]
    name = bare_name(last.operation.name)
    keys = [key for key, operation in cell.tables.operations.items() if bare_name(operation.name) == name]
    events = cell.ranks[last.rank].events
    starts = events["start"][np.isin(events["operation"], keys) & has_flag(events, Flag.LAUNCH)]
    return 2 * len(starts[starts > last.start]) > len(starts)


def _explanation(compiles: list[Call]) -> str:
    """The latest example of the most frequent reason, and its remedy."""
    kind, _ = Counter(map(_kind_of_reason, compiles[1:])).most_common(1)[0]
    call = next(call for call in reversed(compiles) if _kind_of_reason(call) == kind)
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


def _kind_of_reason(call: Call) -> str:
    """What had changed, without the old and new value."""
    if call.operation.is_new:
        return "new"
    return call.operation.reason.partition(" was ")[0]


def _lone_recompiles(cell: Cell, noted: set[str]) -> Iterator[str]:
    """Notes on functions that some ranks compiled again, and others that run it did not, unless already `noted`."""
    if not any(map(_is_users_recompile, cell.tables.operations.values())):
        return
    read = {rank for rank, seen in cell.ranks.items() if not seen.unread}
    users: dict[str, set[int]] = defaultdict(set)
    again: dict[str, set[int]] = defaultdict(set)
    by_reason: dict[tuple[str, str], set[int]] = defaultdict(set)
    for rank, seen in cell.ranks.items():
        compiles = seen.events[seen.events["kind"] == Kind.COMPILE]
        for call in cell.calls(rank, first_of_each(compiles, "operation")):
            name = call.operation.name
            if call.group_id:
                users[name] |= call.group.members
            elif cell.is_whole_program:
                users[name].add(rank)
            else:  # an earlier cell may have compiled it on any rank
                users[name] |= read
            if _is_users_recompile(call.operation):
                by_reason[name, call.operation.reason].add(rank)
                again[name].add(rank)
    notes = []
    for (name, reason), ranks in sorted(by_reason.items()):
        spared = (read & users[name]) - again[name]
        if spared and name not in noted:
            notes.append(f"Only {label(ranks)} compiled {name} again: {reason}.")
    yield from notes[:MOST_NOTES]


def _is_users_recompile(operation: Operation) -> bool:
    return bool(operation.reason) and operation.user
