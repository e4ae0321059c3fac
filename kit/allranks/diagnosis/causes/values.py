"""`values`: arrays that JAX takes for replicated, though their copies differ."""

from __future__ import annotations

from collections.abc import Iterator

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import TIE, Explanation, Fault, Side, minority
from allranks.trace import ranges
from allranks.trace.cell import Cell
from allranks.trace.entries import Values

_ADVICE = (
    "JAX never checks or repairs the copies of a replicated array. Use the same seed and the same host values on "
    "all ranks, or send rank 0's copy with multihost_utils.broadcast_one_to_all."
)


def unequal_copies(evidence: Evidence) -> Iterator[Fault]:
    differing = _differing(evidence.cell)
    if differing and not evidence.cell.idle:
        first = differing[0]
        sides = [sorted(ranges.parse(side)) for side in first.sides]
        yield Fault(culprits=minority(sides), others=[rank for side in sides for rank in side], site=first.frame)


def _differing(cell: Cell) -> list[Values]:
    """What was computed from a bad array differs too, and is assigned later."""
    differing = [values for values in cell.values if not values.rounding]
    return sorted(differing, key=lambda v: (v.frame.file == cell.name, v.frame.line) if v.frame else (True, 2**31))


def explain(evidence: Evidence, fault: Fault) -> Explanation:
    first, *others = _differing(evidence.cell)
    details = [f"{first.difference[:1].upper()}{first.difference[1:]}."]
    if not fault.culprits:
        details.append(TIE)
    if others:
        more = f" and {len(others) - 5} more" if len(others) > 5 else ""
        details.append(f"These differ too: {', '.join(values.path for values in others[:5])}{more}.")
    pairs = zip(map(ranges.parse, first.sides), first.samples)
    sides = [Side(tuple(sorted(ranks)), sample, first.path, first.frame) for ranks, sample in pairs]
    return Explanation(f"{first.path} is declared replicated, but differs between ranks", sides, details, _ADVICE)
