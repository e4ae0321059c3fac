"""Pair a deserialised executable with the one that its peers compiled.

On GPUs ranks are compared by their lowered programs, since tuning changes the compiled ones. A deserialised executable
has none, so it is taken for the program that a peer launches beside it, if the two have one outline.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np

from allranks.trace.cell import Call, Cell, RankCell
from allranks.trace.masks import has_flag
from allranks.trace.records import Flag


class Counterparts(NamedTuple):
    """Two launches at one position."""

    deserialised: Call
    compiled: Call


def with_copies_paired(cell: Cell) -> Cell:
    """The cell, in which such an executable has the signature of its compiled counterpart."""
    if not _candidates(cell):
        return cell
    signatures = {copy.signature: compiled.signature for copy, compiled in counterparts(cell)}
    ranks = {rank: _renamed(seen, signatures) for rank, seen in cell.ranks.items()}
    return dataclasses.replace(cell, ranks=ranks)


def counterparts(cell: Cell) -> Iterator[Counterparts]:
    """The first launch of each deserialised program that has a compiled one at its position, and that one."""
    for key, candidates in _candidates(cell).items():
        copies, compiled = _launches(cell, [key]), _launches(cell, candidates)
        if common := copies.keys() & compiled.keys():
            position = min(common)
            yield Counterparts(cell.call(*copies[position]), cell.call(*compiled[position]))


def _candidates(cell: Cell) -> dict[int, list[int]]:
    """For each deserialised operation, the compiled ones of its outline, if there are any."""
    operations = cell.tables.operations
    found: dict[int, list[int]] = {}
    for key, copy in operations.items():
        if not copy.is_deserialised:
            continue
        for other, operation in operations.items():
            if operation.outline == copy.outline and not operation.is_deserialised:
                found.setdefault(key, []).append(other)
    return found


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
    events["chain"][has_flag(events, Flag.LAUNCH)] = 0  # it hashes signatures as they were recorded
    digests = []
    for entry in seen.digests:
        signature = signatures.get(entry.signature, entry.signature)
        digests.append(msgspec.structs.replace(entry, signature=signature))
    return dataclasses.replace(seen, events=events, digests=digests)
