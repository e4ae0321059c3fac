"""A fault as facts, and its explanation as sentences. The two are built apart, and only the facts decide anything."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from allranks.ranges import alike
from allranks.trace.cell import Call
from allranks.trace.entries import Frame

MOST_NOTES = 3  # of one kind, in a verdict
TIE = "The trace does not decide which side is wrong: either may need the change."


class Cause(enum.StrEnum):
    ABSENT = "absent"
    ORDER = "order"
    MISMATCH = "mismatch"
    PROGRAM = "program"
    COMPILE = "compile"
    BLOCKED = "blocked"
    ERROR = "error"
    CRASH = "crash"
    CYCLE = "cycle"
    RUNTIME = "runtime"
    VALUES = "values"
    NAN = "nan"
    NONE = "none"


@dataclass(kw_only=True)
class Fault:
    culprits: tuple[int, ...] = ()
    calls: Mapping[int, Call] = field(default_factory=dict)  # by rank: the call at which the fault shows
    others: Sequence[int] = ()  # ranks that are involved without such a call
    site: Frame | None = None  # by default, that of the first call, culprits first
    group: int = 0  # with `position`, the collective at which the ranks part: a record's group and seq
    position: int | None = None
    waited: float | None = None  # set where only waiting speaks for it: the ranks may still go on

    @property
    def ranks(self) -> set[int]:
        return {*self.culprits, *self.calls, *self.others}

    @property
    def own_ranks(self) -> set[int]:
        """If an earlier fault involves one of these, this one is taken for its effect."""
        return self.ranks


class OwnFailure(Fault):
    """The `others` raised or died of their own accord. That stands, whatever else is wrong with those that wait."""

    @property
    def own_ranks(self) -> set[int]:
        return set(self.others)


@dataclass(frozen=True)
class Side:
    """Ranks that did the same at the divergence."""

    ranks: tuple[int, ...]
    what: str
    name: str = ""
    frame: Frame | None = None
    sequence: tuple[str, ...] = ()  # their calls from here on, where the order is at issue


@dataclass(frozen=True)
class Explanation:
    summary: str
    sides: Sequence[Side] = ()
    details: Sequence[str] = ()
    advice: str = ""
    missing_devices: tuple[int, ...] = ()  # with --deep: those that never reached the collective


def sides_of(calls: Mapping[int, Call], collective: int = 0) -> list[Side]:
    """Group ranks by their call. `collective` picks the one to show of a program's."""
    groups = alike(calls, lambda c: (c.signature, c.operation_id, c.site_id, c.group_id, c.peer, c.tag))
    shown: dict[tuple[str, str, Frame | None, int], list[int]] = {}
    for ranks in groups:
        call = calls[ranks[0]]
        shown.setdefault((call.describe(collective), call.name, call.frame, call.signature), []).extend(ranks)
    return [Side(tuple(sorted(ranks)), what, name, frame) for (what, name, frame, _), ranks in shown.items()]


def minority(groups: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """All ranks outside the largest group; none where no group is the largest."""
    ranked = sorted(groups, key=len, reverse=True)
    if len(ranked) < 2 or len(ranked[0]) == len(ranked[1]):
        return ()
    return tuple(sorted(rank for group in ranked[1:] for rank in group))


def first_frame(calls: Iterable[Call]) -> Frame | None:
    return next((call.frame for call in calls if call.frame), None)


def sentence(words: str) -> str:
    return f"{words[:1].upper()}{words[1:]}."
