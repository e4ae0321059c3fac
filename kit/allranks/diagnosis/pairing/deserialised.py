"""Pair a deserialised executable with the one that its peers compiled.

On GPUs ranks are compared by their lowered programs, since tuning changes the compiled ones. A deserialised executable
has none, so it is taken for the program that a peer launches beside it, if the two have one outline.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import msgspec
import numpy as np

from allranks.diagnosis.faults import MOST_NOTES
from allranks.trace.cell import Call, Cell, RankCell
from allranks.trace.records import Flag


def with_copies_paired(cell: Cell) -> Cell:
    """The cell, in which such an executable has the signature of its compiled counterpart."""
    if not _candidates(cell):
        return cell
    signatures = {copy.signature: compiled.signature for copy, compiled in _pairs(cell)}
    return dataclasses.replace(cell, ranks={rank: _renamed(seen, signatures) for rank, seen in cell.ranks.items()})


def notes(cell: Cell) -> Iterator[str]:
    unlike = [pair for pair in _pairs(cell) if pair[0].operation.tuning != pair[1].operation.tuning]
    for copy, compiled in unlike[:MOST_NOTES]:
        yield (
            f"Rank {copy.rank} deserialised {copy.operation.name}, which rank {compiled.rank} compiled to other "
            "instructions. Their arguments and collectives agree, so that runs. What they compute was not compared."
        )


def _candidates(cell: Cell) -> dict[int, list[int]]:
    """For each deserialised operation, the compiled ones of its outline, if there are any."""
    operations = cell.tables.operations
    found = {}
    for key in [key for key, operation in operations.items() if operation.is_deserialised]:
        alike = [other for other, operation in operations.items() if operation.outline == operations[key].outline]
        if compiled := [other for other in alike if not operations[other].is_deserialised]:
            found[key] = compiled
    return found


def _pairs(cell: Cell) -> Iterator[tuple[Call, Call]]:
    """The first launch of each deserialised program that has a compiled one at its position, and that one."""
    for key, candidates in _candidates(cell).items():
        copies, compiled = _launches(cell, [key]), _launches(cell, candidates)
        if common := copies.keys() & compiled.keys():
            position = min(common)
            yield cell.call(*copies[position]), cell.call(*compiled[position])


def _launches(cell: Cell, operations: list[int]) -> dict[tuple[int, int], tuple[int, np.void]]:
    """By group and position, one rank that launched one of these there, and its record."""
    found: dict[tuple[int, int], tuple[int, np.void]] = {}
    for rank, seen in cell.ranks.items():
        events = seen.events[np.isin(seen.events["operation"], np.array(operations, np.uint64))]
        for row, position in enumerate(events[["group", "seq"]].tolist()):
            if position not in found:
                found[position] = rank, events[row]
    return found


def _renamed(seen: RankCell, signatures: dict[int, int]) -> RankCell:
    events = seen.events.copy()
    for old, new in signatures.items():
        events["signature"][seen.events["signature"] == old] = new
    events["chain"][events["flags"] & Flag.LAUNCH > 0] = 0  # it hashes signatures as they were recorded
    digests = [
        msgspec.structs.replace(entry, signature=signatures.get(entry.signature, entry.signature))
        for entry in seen.digests
    ]
    return dataclasses.replace(seen, events=events, digests=digests)
