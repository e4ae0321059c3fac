"""Merge the ranks' Python stacks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from allranks.diagnosis.grouping import variants
from allranks.english import label
from allranks.trace.cell import Cell, RankCell
from allranks.trace.entries.base import Frame, innermost_of_user
from allranks.trace.entries.process import Thread


@dataclass(frozen=True)
class MergedStack:
    """A Python stack that some ranks share."""

    ranks: tuple[int, ...]
    thread: str  # empty for the cell's own
    frames: tuple[Frame, ...]  # innermost first


def merge_stacks(cell: Cell, ranks: Iterable[int] | None = None) -> tuple[MergedStack, ...]:
    """The distinct stacks of these ranks, or of all.

    The cell's own thread comes first, then other threads that run the user's code. Rare stacks lead.
    """
    if ranks is None:
        ranks = cell.ranks
    shared: dict[tuple[bool, tuple[Frame, ...]], tuple[str, set[int]]] = {}
    for rank in sorted(cell.ranks.keys() & set(ranks)):
        for thread in threads_of(cell.ranks[rank]):
            if _is_of_interest(thread):
                _, members = shared.setdefault((thread.main, thread.frames), (_name(thread), set()))
                members.add(rank)
    merged = []
    for (_, frames), (name, members) in shared.items():
        merged.append(MergedStack(tuple(sorted(members)), name, frames))
    return tuple(sorted(merged, key=lambda stack: (bool(stack.thread), len(stack.ranks), stack.ranks)))


def _is_of_interest(thread: Thread) -> bool:
    if thread.main:
        return bool(thread.frames)
    return innermost_of_user(thread.frames) is not None


def _name(thread: Thread) -> str:
    if thread.main or thread.name == "MainThread":
        return ""
    return thread.name or "without a name"


def threads_of(seen: RankCell) -> tuple[Thread, ...]:
    """The threads in a rank's latest stack, if it has one."""
    if seen.stack is None:
        return ()
    return seen.stack.threads


def users_threads(seen: RankCell) -> list[Thread]:
    """The threads that run the user's code."""
    return [thread for thread in threads_of(seen) if innermost_of_user(thread.frames)]


def current_line(seen: RankCell) -> Frame | None:
    """The innermost line of the user's code that the cell's thread was last seen in."""
    for thread in threads_of(seen):
        if thread.main:
            return innermost_of_user(thread.frames)
    return None


def native_stack_lines(native: Mapping[int, tuple[str, ...]]) -> list[str]:
    """A line for each of the first few distinct native stacks, which are given by rank."""
    known = {rank: functions for rank, functions in native.items() if functions}
    return [f"Native stack of {label(ranks)}: {' < '.join(functions)}" for ranks, functions in variants(known)[:4]]
