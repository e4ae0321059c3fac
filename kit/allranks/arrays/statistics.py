"""The smallest, largest and mean element of arrays, for `%ranks compare`. They are read block by block."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from allranks.arrays.blocks import stacked_blocks, stacks
from allranks.arrays.leaves import portable
from allranks.protocol.variables import Statistics


class Tally(NamedTuple):
    """What one block adds to the statistics."""

    least: int | float  # of its finite elements, like the next three
    most: int | float
    total: float
    finite: int
    nans: int
    infinities: int


def tallies_of(arrays: Sequence[Any]) -> list[Sequence[Tally]]:
    """Those of all blocks, for each of some arrays of one shape and type. Of complex numbers the magnitudes count."""
    if not arrays[0].size:
        return [() for _ in arrays]
    found: list[Sequence[Tally]] = []
    for stack in stacks(arrays):
        with np.errstate(all="ignore"):
            by_block = [_tally(block) for block in stacked_blocks(stack)]
        found += zip(*by_block)
    return found


def _tally(block: np.ndarray) -> list[Tally]:
    rows = portable(block).reshape(len(block), -1)
    if rows.dtype.kind == "c":
        rows = np.abs(rows)
    if rows.dtype.kind not in "iu":  # a float cannot hold every seed
        rows = rows.astype(np.promote_types(rows.dtype, np.float32), copy=False)
    is_finite = np.isfinite(rows)
    if is_finite.all():
        least, most, totals = rows.min(axis=1), rows.max(axis=1), rows.sum(axis=1, dtype=np.float64)
        nans = flawed = np.zeros(len(rows), int)
    else:
        least = rows.min(axis=1, where=is_finite, initial=np.inf)
        most = rows.max(axis=1, where=is_finite, initial=-np.inf)
        totals = rows.sum(axis=1, where=is_finite, dtype=np.float64)
        nans, flawed = np.isnan(rows).sum(axis=1), (~is_finite).sum(axis=1)
    columns = least, most, totals, rows.shape[1] - flawed, nans, flawed - nans
    return list(map(Tally, *(column.tolist() for column in columns)))


def statistics_of(tallies: Iterable[Tally]) -> Statistics:
    least: int | float = math.inf
    most: int | float = -math.inf
    total, finite, nans, infinities = 0.0, 0, 0, 0
    for tally in tallies:
        least, most = min(least, tally.least), max(most, tally.most)
        total += tally.total
        finite += tally.finite
        nans += tally.nans
        infinities += tally.infinities
    if not finite:
        return Statistics(math.nan, math.nan, math.nan, nans, infinities)
    if not isinstance(least, int):  # a long double is no float of Python's
        least, most = float(least), float(most)
    mean = least if least == most else total / finite
    return Statistics(least, most, mean, nans, infinities)
