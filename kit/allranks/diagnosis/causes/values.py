"""`values`: arrays that JAX treats as replicated, though their copies differ."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from allranks import english, ranges
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import TIE, Explanation, Fault, Side, minority, sentence
from allranks.diagnosis.grouping import all_of
from allranks.source.structure import END
from allranks.trace.cell import Cell
from allranks.trace.entries.base import innermost_of_user
from allranks.trace.entries.cells import Error
from allranks.trace.entries.values import Found, Values

_ADVICE = (
    "JAX never checks or repairs the copies of a replicated array. Use the same seed and the same host values on "
    "all ranks, or send rank 0's copy with multihost_utils.broadcast_one_to_all."
)


def unequal_copies(evidence: Evidence) -> Iterator[Fault]:
    """The first variable whose copies differ at the end of a cell that all ranks ran."""
    differing = _differing(evidence.cell)
    if differing and not evidence.cell.idle:
        first = differing[0]
        sides = [_ranks(side) for side in first.sides]
        yield Fault(culprits=minority(sides), others=all_of(sides), site=first.frame)


def _differing(cell: Cell) -> list[Values]:
    """The variables that differ, in the order of their assignment, since what is computed from one differs too."""

    def order(values: Values) -> tuple[bool, int]:
        if values.frame is None:
            return True, END
        return values.frame.file == cell.name, values.frame.line  # earlier cells come first

    return sorted((values for values in cell.values_found(Found.AT_END) if not values.rounding), key=order)


def _ranks(side: str) -> tuple[int, ...]:
    return tuple(sorted(ranges.parse(side)))


def explain(evidence: Evidence, fault: Fault) -> Explanation:
    first, *others = _differing(evidence.cell)
    sides = [Side(_ranks(side), sample, first.path, first.frame) for side, sample in zip(first.sides, first.samples)]
    details = [sentence(first.difference)]
    if not fault.culprits:
        details.append(TIE)
    if others:
        details.append(f"These differ too: {english.listed([values.path for values in others])}.")
    return Explanation(f"{first.path} is declared replicated, but differs between ranks", sides, details, _ADVICE)


def failed_assertions(evidence: Evidence) -> Iterator[Fault]:
    """A value that JAX compared between ranks itself, and raised for."""
    if versions := _asserted_versions(evidence.cell):
        fault = Fault(culprits=minority(list(versions)), others=list(evidence.cell.ranks))
        if errors := _errors(evidence.cell):
            fault.site = innermost_of_user(errors[0].frames)
        yield fault


def _errors(cell: Cell) -> list[Error]:
    return [seen.error for seen in cell.ranks.values() if seen.error]


def _asserted_versions(cell: Cell) -> dict[tuple[int, ...], str]:
    """A sample for each side. Under JAX 0.7, only the ranks that differ from rank 0 raise, and each tells of itself."""
    entries = cell.values_found(Found.BY_JAX)
    if not entries:
        return {}
    odd = {}
    for values in entries:
        for side, sample in itertools.zip_longest(values.sides[1:], values.samples[1:], fillvalue="another value"):
            odd[_ranks(side)] = sample
    usual = tuple(sorted(cell.everyone.difference(*odd)))
    return {usual: entries[0].samples[0], **odd}


def explain_assertion(evidence: Evidence, fault: Fault) -> Explanation:
    cell = evidence.cell
    values = cell.values_found(Found.BY_JAX)[0]
    sides = [Side(ranks, sample, values.path, fault.site) for ranks, sample in _asserted_versions(cell).items()]
    details = [sentence(values.difference), "JAX compared it, and raised an AssertionError."]
    if not fault.culprits:
        details.append(TIE)
    what = "the value passed to assert_equal"
    advice = "Compute it from the same seed and host values on all ranks, and fill all of its elements."
    if any(map(_is_from_device_put, _errors(cell))):
        what = "the value passed to device_put"
        advice += " If it is each rank's own data, use jax.make_array_from_process_local_data."
    if values.path:
        what = f"{values.path} of {what}"
    return Explanation(f"{what} differs between ranks", sides, details, advice)


def _is_from_device_put(error: Error) -> bool:
    return any("device_put" in frame.function for frame in error.frames)
