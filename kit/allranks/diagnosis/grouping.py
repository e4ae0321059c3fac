"""Group and pick from what is known by rank. Most of the diagnosis works on such mappings."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from allranks.ranges import alike

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


class Variant(NamedTuple, Generic[T]):
    """Ranks that agree, and the value of the lowest of them."""

    ranks: tuple[int, ...]
    value: T


def variants(values: Mapping[int, T], key: Callable[[T], Hashable] = lambda value: value) -> list[Variant[T]]:
    """Group the ranks whose values have equal keys, in order of their lowest ranks."""
    return [Variant(tuple(ranks), values[ranks[0]]) for ranks in alike(values, key)]


def group_by(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """The items with each key. Both keys and items keep their order."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def all_of(groups: Iterable[Iterable[T]]) -> list[T]:
    """The members of all groups, in order."""
    return list(itertools.chain.from_iterable(groups))


def only(values: Mapping[int, T], ranks: Iterable[int]) -> dict[int, T]:
    """The values of those `ranks` that have one, in the order of `ranks`."""
    return {rank: values[rank] for rank in ranks if rank in values}


def without(values: Mapping[int, T], ranks: Iterable[int]) -> dict[int, T]:
    """The values of all other ranks than these."""
    left_out = set(ranks)
    return {rank: value for rank, value in values.items() if rank not in left_out}


def first_value(values: Mapping[Any, T]) -> T:
    return next(iter(values.values()))


def differ(values: Iterable[Hashable]) -> bool:
    """Whether there is more than one distinct value."""
    return len(set(values)) > 1
