"""Sets of ranks: write and read them as text, such as `0-2,5`, and group ranks by what they hold."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

MAX_RANKS = 65_536
_RANGE = re.compile(r"\s*([0-9]{1,9})(?:-([0-9]{1,9}))?\s*")

T = TypeVar("T")


def spell(ranks: Iterable[int]) -> str:
    """Write ranks as `0-2,5`."""
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    return ",".join(_spell_run(first, last) for first, last in runs)


def _spell_run(first: int, last: int) -> str:
    if first == last:
        return str(first)
    return f"{first}-{last}"


@functools.lru_cache(maxsize=64)  # each barrier has a group of its own, and most are of all ranks
def parse(text: str) -> frozenset[int]:
    """Read ranks that are written as `0-2,5`. Anything else raises ValueError."""
    complaint = f"{text!r} is not a list of ranks such as 0,2-3"
    ranks: set[int] = set()
    for part in text.split(","):
        match = _RANGE.fullmatch(part)
        if not match:
            raise ValueError(complaint)
        first = int(match[1])
        last = int(match[2] or first)
        if not first <= last < MAX_RANKS:
            raise ValueError(complaint)
        ranks.update(range(first, last + 1))
    return frozenset(ranks)


def alike(values: Mapping[int, T], key: Callable[[T], Hashable] = lambda value: value) -> list[list[int]]:
    """Group the ranks whose values have equal keys. The groups are in order of their lowest ranks."""
    groups: dict[Hashable, list[int]] = {}
    for rank in sorted(values):
        groups.setdefault(key(values[rank]), []).append(rank)
    return list(groups.values())
