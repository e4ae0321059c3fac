"""How far the copies of an array are apart."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from allranks.ranges import spell
from allranks.trace.entries.values import Values
from allranks.trace.privacy import public_path

MOST_SAMPLED = 8  # versions of one array
_SAMPLE_LENGTH = 3


def describe(cell: int, path: str, sides: Sequence[Sequence[int]], copies: Sequence[np.ndarray]) -> Values:
    """Say where and by how much an array differs. `copies` has the version of each side, or of the first few."""
    first, *others = copies
    unequal = np.logical_or.reduce([_unequal(first, other) for other in others])
    start, count = int(unequal.argmax()), int(unequal.sum())
    largest = max(largest_difference(first, other) for other in others)
    difference = f"the largest difference is {largest:.3g}"
    if count < first.size:
        index = ",".join(map(str, np.unravel_index(start, first.shape)))
        where = "differs, at" if count == 1 else "differ, the first at"
        difference = f"{count:,} of {first.size:,} elements {where} [{index}]; {difference}"
    samples = tuple(_sample(copy, start) for copy in copies)
    return Values(cell, public_path(path), tuple(map(spell, sides)), samples, difference)


def largest_difference(a: np.ndarray, b: np.ndarray) -> float:
    """The largest gap between two elements. NaN equals NaN, and is infinitely far from any number."""
    unequal = _unequal(a, b)
    exact = object if a.dtype.kind in "iub" else np.result_type(a, b, np.float64)
    with np.errstate(all="ignore"):
        gaps = np.abs(a[unequal].astype(exact) - b[unequal].astype(exact)).astype(np.float64)
    return float(np.where(np.isnan(gaps), np.inf, gaps).max(initial=0))


def _unequal(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.asarray((a != b) & ~((a != a) & (b != b)))


def _sample(values: np.ndarray, start: int) -> str:
    stop = start + _SAMPLE_LENGTH
    shown = [_spell(value) for value in values.ravel()[start:stop].tolist()]
    if not values.ndim:
        return shown[0]
    if start > 0:
        shown.insert(0, "...")
    if stop < values.size:
        shown.append("...")
    return f"[{', '.join(shown)}]"


def _spell(value: complex) -> str:
    """Spell an element. A count keeps all its digits, since the difference may be in the last."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return f"{value:.0f}"
    if isinstance(value, int):
        return str(value)
    return f"{value:.6g}"
