"""Mistakes within one rank's own MPI call: `mismatch` for its types and sizes, `values` for receives in one buffer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import Explanation, Fault, Side
from allranks.english import subject
from allranks.ranges import alike
from allranks.trace.cell import Cell
from allranks.trace.tables import Misuse, Site

_SHARED = "shared"


@dataclass(kw_only=True)
class Misused(Fault):
    misuses: dict[int, Misuse]  # each rank's first, all of one kind


def wrong_types(evidence: Evidence) -> Iterator[Misused]:
    return _fault(evidence.cell, [each for each in _certain(evidence.cell) if each.kind != _SHARED])


def shared_buffers(evidence: Evidence) -> Iterator[Misused]:
    return _fault(evidence.cell, [each for each in _certain(evidence.cell) if each.kind == _SHARED])


def _certain(cell: Cell) -> Iterator[Misuse]:
    """Where no member of a group sends the type that it receives, and all differ alike, none gets what it expects."""
    misuses = [each for each in cell.tables.misuses if each.cell == cell.number and each.rank in cell.ranks]
    sharing = defaultdict(set)
    for each in misuses:
        sharing[each.group, each.call, each.given, each.other].add(each.rank)
    for each in misuses:
        group = cell.tables.groups.get(each.group)
        if not each.group or (group and sharing[each.group, each.call, each.given, each.other] == group.members):
            yield each


def _fault(cell: Cell, misuses: list[Misuse]) -> Iterator[Misused]:
    if not misuses:
        return
    first = min(misuses, key=lambda each: each.rank)
    by_rank: dict[int, Misuse] = {}
    for each in misuses:
        if each.kind == first.kind:
            by_rank.setdefault(each.rank, each)
    ranks = tuple(sorted(by_rank))
    # Ranks that all make one mistake do not diverge, so none is to blame.
    culprits = () if len(ranks) == cell.size and first.kind != _SHARED else ranks
    yield Misused(
        misuses=dict(sorted(by_rank.items())), culprits=culprits, others=ranks, site=_site(cell, first.site).frame
    )


def _site(cell: Cell, key: int) -> Site:
    return cell.tables.sites.get(key) or Site()


def _side(cell: Cell, ranks: list[int], what: str, key: int) -> Side:
    site = _site(cell, key)
    return Side(tuple(ranks), what, ", ".join(filter(None, site.operands)), site.frame)


def _groups(fault: Misused) -> Iterator[tuple[list[int], Misuse]]:
    for ranks in alike(fault.misuses, lambda each: (each.call, each.given, each.other, each.site, each.earlier_site)):
        yield list(ranks), fault.misuses[ranks[0]]


def explain_types(evidence: Evidence, fault: Misused) -> Explanation:
    ranks, first = next(_groups(fault))
    if first.kind == "declared":
        row = "{0.call} {0.given} as {0.other}"
        summary = f"{subject(ranks, 'declares', 'declare')} an array of {first.given} as {first.other} in {first.call}"
        detail = "MPI converts nothing: it cuts the array's bytes into items of the declared type."
        advice = (
            "Pass the array without a datatype, and mpi4py takes the one that fits. "
            "mpi4py.util.dtlib.from_numpy_dtype(array.dtype) gives that datatype too."
        )
    else:
        row = "{0.call} {0.given} into {0.other}"
        summary = f"{subject(ranks, 'sends', 'send')} {first.given} in {first.call}, to be received as {first.other}"
        if first.kind == "sizes":
            detail = "These are the sizes of one rank's part. Without counts, mpi4py divides a buffer into equal parts."
            advice = "Make the buffer that holds all parts exactly as large as these together, or give it a count."
        else:
            detail = "MPI converts nothing: it copies the bytes, which then stand for other numbers."
            advice = "Give both buffers the same dtype, as with np.empty(length, dtype=sent.dtype)."
    sides = [_side(evidence.cell, same, row.format(each), each.site) for same, each in _groups(fault)]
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
