"""Fold what the ranks print alike."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from allranks.english import label


class Item(NamedTuple):
    """One line of output, or one display."""

    stream: str  # stdout, stderr, display or gap
    text: str  # safe to print. A display's may have several lines.
    bundle: str = ""  # the data and metadata of a display that is more than text, as JSON


# Each stands where a rank's output was cut. Being equal on all ranks, they fold into one notice.
LINES_GAP, DISPLAYS_GAP = Item("gap", "line"), Item("gap", "display")


class Folded(NamedTuple):
    """An item, and the ranks that printed it."""

    ranks: list[int]
    item: Item


Part = Folded | str  # a string is a remark of our own, which has no ranks


def as_text(parts: Iterable[Part]) -> str:
    pieces = []
    for part in parts:
        if isinstance(part, str):
            pieces.append(part)
        else:
            pieces.append(with_label(part.ranks, part.item.text.split("\n")))
    return "".join(pieces)


def with_label(ranks: Iterable[int], lines: Iterable[str]) -> str:
    name = label(ranks)
    return "".join(f"[{name}] {line}\n" for line in lines)


def fold(items: Mapping[int, Sequence[Item]]) -> Iterator[Folded]:
    """Merge the ranks' items, keeping each rank's order. The result does not depend on when they arrived."""
    queues: dict[int, deque[Item]] = {}
    holders: dict[int, Counter[Item]] = {}  # how often each item is still in a rank's queue
    owners: Counter[Item] = Counter()  # in how many queues it is
    for rank in sorted(items):
        if items[rank]:
            queues[rank] = deque(items[rank])
            holders[rank] = Counter(items[rank])
            owners.update(holders[rank].keys())
    while queues:
        heads: dict[Item, list[int]] = {}
        for rank, queue in queues.items():
            heads.setdefault(queue[0], []).append(rank)
        item = _next_item(heads, owners)
        for rank in heads[item]:
            queues[rank].popleft()
            holders[rank][item] -= 1
            if not holders[rank][item]:
                owners[item] -= 1
            if not queues[rank]:
                del queues[rank]
        yield Folded(heads[item], item)


def _next_item(heads: Mapping[Item, list[int]], owners: Counter[Item]) -> Item:
    """An item waits for the other ranks that will come to it, unless they all wait for each other."""
    for item, ranks in heads.items():
        if len(ranks) == owners[item]:
            return item
    return next(iter(heads))
