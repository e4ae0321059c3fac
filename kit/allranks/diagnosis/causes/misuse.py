"""Mistakes within one rank's own MPI call: `mismatch` for its types and sizes, `values` for receives in one buffer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import Explanation, Fault, Side
from allranks.diagnosis.grouping import Variant, variants
from allranks.english import subject
from allranks.trace.cell import Cell
from allranks.trace.tables import Misuse

_SHARED = "shared"


@dataclass(kw_only=True)
class Misused(Fault):
    misuses: dict[int, Misuse]  # each rank's first, all of one kind


def wrong_types(evidence: Evidence) -> Iterator[Misused]:
    """Calls whose own arguments disagree on a type or a size."""
    return _fault(evidence.cell, [each for each in _certain(evidence.cell) if each.kind != _SHARED])


def shared_buffers(evidence: Evidence) -> Iterator[Misused]:
    """Receives that were open at once on the same memory."""
    return _fault(evidence.cell, [each for each in _certain(evidence.cell) if each.kind == _SHARED])


def _certain(cell: Cell) -> Iterator[Misuse]:
    """The cell's misuses that cannot be right.

    One member of a group may send another type than it receives. But if all differ alike, none gets what it expects.
    """
    misuses = [each for each in cell.tables.misuses if each.cell == cell.number and each.rank in cell.ranks]
    sharing = defaultdict(set)
    for misuse in misuses:
        sharing[_mistake(misuse)].add(misuse.rank)
    for misuse in misuses:
        group = cell.tables.groups.get(misuse.group)
        is_on_all_members = group is not None and sharing[_mistake(misuse)] == group.members
        if is_on_all_members or not misuse.group:
            yield misuse


def _mistake(misuse: Misuse) -> Hashable:
    return misuse.group, misuse.call, misuse.given, misuse.other


def _fault(cell: Cell, misuses: list[Misuse]) -> Iterator[Misused]:
    if not misuses:
        return
    by_rank: dict[int, Misuse] = {}
    in_order = sorted(misuses, key=lambda misuse: misuse.rank)
    first = in_order[0]
    for misuse in in_order:
        if misuse.kind == first.kind:
            by_rank.setdefault(misuse.rank, misuse)
    culprits = tuple(by_rank)
    if len(by_rank) == cell.size and first.kind != _SHARED:
        culprits = ()  # ranks that all make one mistake do not diverge
    yield Misused(misuses=by_rank, culprits=culprits, others=tuple(by_rank), site=cell.tables.site(first.site).frame)


def _side(cell: Cell, ranks: tuple[int, ...], what: str, key: int) -> Side:
    site = cell.tables.site(key)
    return Side(ranks, what, ", ".join(filter(None, site.operands)), site.frame)


def _groups(fault: Misused) -> list[Variant[Misuse]]:
    return variants(fault.misuses, lambda each: (each.call, each.given, each.other, each.site, each.earlier_site))


def explain_types(evidence: Evidence, fault: Misused) -> Explanation:
    ranks, first = _groups(fault)[0]
    if first.kind == "declared":
        row = "{call} {given} as {other}"
        summary = f"{subject(ranks, 'declares', 'declare')} an array of {first.given} as {first.other} in {first.call}"
        detail = "MPI converts nothing: it cuts the array's bytes into items of the declared type."
        advice = (
            "Pass the array without a datatype, and mpi4py takes the one that fits. "
            "mpi4py.util.dtlib.from_numpy_dtype(array.dtype) gives that datatype too."
        )
    else:
        row = "{call}: sends {given}, receives {other}"
        summary = f"{subject(ranks, 'sends', 'send')} {first.given} in {first.call}, to be received as {first.other}"
        if first.kind == "sizes":
            detail = "These are the sizes of one rank's part. Without counts, mpi4py divides a buffer into equal parts."
            advice = "Make the buffer that holds all parts exactly as large as these together, or give it a count."
        else:
            detail = "MPI converts nothing: it copies the bytes, which then stand for other numbers."
            advice = "Give both buffers the same dtype, as with np.empty(length, dtype=sent.dtype)."
    sides = []
    for same, misuse in _groups(fault):
        what = row.format(call=misuse.call, given=misuse.given, other=misuse.other)
        sides.append(_side(evidence.cell, same, what, misuse.site))
    return Explanation(summary, sides, [detail], advice)


def explain_shared(evidence: Evidence, fault: Misused) -> Explanation:
    sides = []
    for ranks, each in _groups(fault):
        sides.append(_side(evidence.cell, ranks, each.given, each.earlier_site))
        sides.append(_side(evidence.cell, ranks, each.call, each.site))
    return Explanation(
        f"{subject(fault.culprits, 'has', 'have')} two receives open at once that write to the same memory",
        sides,
        ["Both got their message, so one has overwritten the other. Which one did may change from run to run."],
        "Give each open receive a buffer of its own. Or wait for the first and use its data before you post the next.",
    )
