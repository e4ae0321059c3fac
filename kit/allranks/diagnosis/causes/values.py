"""`values`: arrays that JAX takes for replicated, though their copies differ."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from allranks import english, ranges
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import TIE, Explanation, Fault, Side, minority, sentence
from allranks.trace.cell import Cell
from allranks.trace.entries import Found, Values, innermost_of_user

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
    differing = [values for values in cell.values_found(Found.AT_END) if not values.rounding]
    return sorted(differing, key=lambda v: (v.frame.file == cell.name, v.frame.line) if v.frame else (True, 2**31))


def explain(evidence: Evidence, fault: Fault) -> Explanation:
    first, *others = _differing(evidence.cell)
    details = [sentence(first.difference)]
    if not fault.culprits:
        details.append(TIE)
    if others:
        details.append(f"These differ too: {english.listed([values.path for values in others])}.")
    pairs = zip(map(ranges.parse, first.sides), first.samples)
    sides = [Side(tuple(sorted(ranks)), sample, first.path, first.frame) for ranks, sample in pairs]
    return Explanation(f"{first.path} is declared replicated, but differs between ranks", sides, details, _ADVICE)


def failed_assertions(evidence: Evidence) -> Iterator[Fault]:
    if versions := _asserted_versions(evidence.cell):
        errors = (seen.error for seen in evidence.cell.ranks.values() if seen.error)
        site = next((innermost_of_user(error.frames) for error in errors), None)
        yield Fault(culprits=minority(list(versions)), others=list(evidence.cell.ranks), site=site)


def _asserted_versions(cell: Cell) -> dict[tuple[int, ...], str]:
    """A sample for each side. Under JAX 0.7, only the ranks that differ from rank 0 raise, and each tells of itself."""
    entries = cell.values_found(Found.BY_JAX)
    odd = {}
    for values in entries:
        for side, sample in itertools.zip_longest(values.sides[1:], values.samples[1:], fillvalue="another value"):
            odd[tuple(sorted(ranges.parse(side)))] = sample
    usual = tuple(sorted(cell.everyone.difference(*odd)))
    return {usual: entries[0].samples[0], **odd} if entries else {}


def explain_assertion(evidence: Evidence, fault: Fault) -> Explanation:
    values = evidence.cell.values_found(Found.BY_JAX)[0]
    frames = (frame for seen in evidence.cell.ranks.values() if seen.error for frame in seen.error.frames)
    call = "device_put" if any("device_put" in frame.function for frame in frames) else "assert_equal"
    sides = [Side(*version, values.path, fault.site) for version in _asserted_versions(evidence.cell).items()]
    details = [sentence(values.difference), "JAX compared it, and raised an AssertionError."]
    advice = "Compute it from the same seed and host values on all ranks, and fill all of its elements."
    if call == "device_put":
        advice += " If it is each rank's own data, use jax.make_array_from_process_local_data."
    part = f"{values.path} of " if values.path else ""
    summary = f"{part}the value passed to {call} differs between ranks"
    return Explanation(summary, sides, details if fault.culprits else [*details, TIE], advice)
