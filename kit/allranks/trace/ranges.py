"""Write and read sets of ranks as text, such as `0-2,5`, for traces, options and messages."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

MAX_RANKS = 65_536
_MOST_LISTED = 32  # ranks or ranges; a column of a large mesh would fill the screen

T = TypeVar("T")


def spell(ranks: Iterable[int]) -> str:
    """Write ranks as `0-2,5`."""
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


@functools.lru_cache(maxsize=64)  # each barrier has a group of its own, and most are of all ranks
def parse(text: str) -> frozenset[int]:
    """Read ranks that are written as `0-2,5`. Anything else raises ValueError."""
    complaint = f"{text!r} is not a list of ranks such as 0,2-3"
    ranks: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,9})(?:-([0-9]{1,9}))?\s*", part)
        if not match:
            raise ValueError(complaint)
        first = int(match[1])
        last = int(match[2] or first)
        if not first <= last < MAX_RANKS:
            raise ValueError(complaint)
        ranks.update(range(first, last + 1))
    return frozenset(ranks)


def label(ranks: Iterable[int], noun: str = "rank", *, in_full: bool = False) -> str:
    """Write ranks with their noun: `rank 0`, `ranks 1-2`, or for a very long list `64 ranks (0,2,4,6,...,126)`."""
    members = set(ranks)
    if len(members) != 1:
        noun += "s"
    parts = spell(members).split(",")
    if in_full or len(parts) <= _MOST_LISTED:
        return f"{noun} {','.join(parts)}"
    return f"{len(members):,} {noun} ({','.join(parts[:4])},...,{parts[-1]})"


def subject(ranks: Iterable[int], singular: str, plural: str) -> str:
    """Write a label and the verb that agrees with it: `rank 0 waits`, `ranks 1-2 wait`."""
    members = set(ranks)
    verb = singular if len(members) == 1 else plural
    return f"{label(members)} {verb}"


def alike(values: Mapping[int, T], key: Callable[[T], Hashable] = lambda value: value) -> list[list[int]]:
    """Group the ranks whose values have equal keys. The groups are in order of their lowest ranks."""
    groups: dict[Hashable, list[int]] = {}
    for rank in sorted(values):
        groups.setdefault(key(values[rank]), []).append(rank)
    return list(groups.values())


def listed(names: Sequence[str], most: int = 5) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
