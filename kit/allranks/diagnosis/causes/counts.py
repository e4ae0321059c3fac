"""`mismatch` in a Gatherv, Scatterv, Allgatherv or Alltoallv: a rank sends another size than its peer expects."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import Explanation, Fault, sides_of
from allranks.diagnosis.pairing.alignment import Alignment
from allranks.english import label, subject
from allranks.ranges import alike
from allranks.trace.cell import Call, Cell
from allranks.trace.records import Flag

_MOST_LISTED = 6
_ADVICE = (
    "Each rank must be told how much the others send. Exchange the counts first, with comm.allgather or comm.alltoall, "
    "and pass them as [buffer, counts]. Without counts, mpi4py assumes equal parts."
)


class Misfit(NamedTuple):
    source: int
    target: int
    sent: str
    expected: str


@dataclass(kw_only=True)
class UnequalCounts(Fault):
    misfits: list[Misfit]  # empty where the trace lacks the counts


def unequal_counts(evidence: Evidence) -> Iterator[UnequalCounts]:
    for alignment in evidence.alignments.values():
        position = _first_imbalance(alignment)
        if position and not evidence.follows_a_difference(calls := alignment.calls_at(position)):
            misfits = list(_misfits(evidence.cell, calls))
            culprits = _culprits(misfits) if next(iter(calls.values())).peer < 0 else ()
            yield UnequalCounts(
                misfits=misfits, culprits=culprits, calls=calls, group=alignment.group, position=position
            )


def _first_imbalance(alignment: Alignment) -> int | None:
    """`rank/probes/native/mpi_counts.h` explains the balances."""
    start, stop = alignment.common.start, alignment.common.stop
    if alignment.tracks.keys() != alignment.members or start >= stop:
        return None
    is_uneven, total = np.ones(stop - start, bool), np.zeros(stop - start, np.int32)
    for track in alignment.tracks.values():
        is_uneven &= track.column("flags", start, stop) & Flag.UNEVEN > 0
        if not is_uneven.any():
            return None
        total += track.column("device", start, stop)
    rows = np.flatnonzero(is_uneven & (total != 0))
    return start + int(rows[0]) if len(rows) else None


def _misfits(cell: Cell, calls: Mapping[int, Call]) -> Iterator[Misfit]:
    found = {rank: cell.tables.counts.get((call.group_id, rank, call.device)) for rank, call in calls.items()}
    counts = {rank: each for rank, each in found.items() if each}
    routes = {(rank, peer) for rank, each in counts.items() for peer in each.sent}
    routes |= {(peer, rank) for rank, each in counts.items() for peer in each.expected}
    for source, target in sorted(routes):
        if source in counts and target in counts:
            sender, receiver = counts[source], counts[target]
            sent, expected = sender.sent.get(target, 0), receiver.expected.get(source, 0)
            if sent != expected:
                yield Misfit(source, target, _spell(sent, sender.sent_type), _spell(expected, receiver.expected_type))


def _spell(size: int, dtype: str) -> str:
    bits = dtype[1:]
    if not size:
        return "nothing"
    return f"{dtype}[{8 * size // int(bits)}]" if bits.isdigit() and int(bits) else f"{size:,} bytes"


def _culprits(misfits: list[Misfit]) -> tuple[int, ...]:
    """Of one pair, either rank may be wrong. One that disagrees with several others is."""
    pairs = {frozenset(misfit[:2]) for misfit in misfits if misfit.source != misfit.target}
    if len(pairs) < 2:
        return ()
    return tuple(frozenset.intersection(*(frozenset(misfit[:2]) for misfit in misfits)))


def explain(evidence: Evidence, fault: UnequalCounts) -> Explanation:
    lines = []
    for same in alike(dict(enumerate(fault.misfits)), lambda misfit: (misfit.source, misfit.sent, misfit.expected)):
        source, _, sent, expected = fault.misfits[same[0]]
        targets = subject((fault.misfits[index].target for index in same), "expects", "expect")
        lines.append(f"Rank {source} sends {sent}, where {targets} {expected} from it.")
    details = lines[:_MOST_LISTED] or ["Their checksums of the counts differ. The trace does not hold the counts."]
    if len(lines) > _MOST_LISTED:
        details.append(f"There are {len(lines) - _MOST_LISTED:,} more such differences.")
    if not fault.culprits:
        details.append("The trace does not decide whether the sender or the receiver is wrong.")
    name = next(iter(fault.calls.values())).operation.name
    who = f"{label(fault.culprits)} and its peers" if fault.culprits else "the ranks"
    return Explanation(f"{who} disagree on the counts of {name}", sides_of(fault.calls), details, _ADVICE)
