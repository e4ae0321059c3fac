"""Merge the ranks' Python stacks."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from allranks.trace.cell import Cell, RankCell
from allranks.trace.entries import Frame, innermost_of_user


@dataclass(frozen=True)
class MergedStack:
    """A Python stack that some ranks share."""

    ranks: tuple[int, ...]
    thread: str  # empty for the cell's own
    frames: tuple[Frame, ...]  # innermost first


def merge_stacks(cell: Cell, ranks: Iterable[int] | None = None) -> tuple[MergedStack, ...]:
    """The cell's own thread first, then other threads that run the user's code. Rare stacks lead."""
    shared: dict[tuple[bool, tuple[Frame, ...]], tuple[str, set[int]]] = {}
    for rank in sorted(cell.ranks.keys() if ranks is None else cell.ranks.keys() & set(ranks)):
        stack = cell.ranks[rank].stack
        for thread in stack.threads if stack else ():
            if thread.frames and (thread.main or innermost_of_user(thread.frames)):
                name = "" if thread.main or thread.name == "MainThread" else thread.name or "without a name"
                shared.setdefault((thread.main, thread.frames), (name, set()))[1].add(rank)
    merged = [MergedStack(tuple(sorted(members)), name, frames) for (_, frames), (name, members) in shared.items()]
    return tuple(sorted(merged, key=lambda stack: (bool(stack.thread), len(stack.ranks), stack.ranks)))


def current_line(seen: RankCell) -> Frame | None:
    """The innermost line of the user's code that the cell's thread was last seen in."""
    threads = seen.stack.threads if seen.stack else ()
    return next((innermost_of_user(thread.frames) for thread in threads if thread.main), None)
