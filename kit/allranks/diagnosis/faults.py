"""A fault as facts, and its explanation as sentences. The two are built apart, and only the facts decide anything."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from allranks.diagnosis.forks import Callers
from allranks.diagnosis.grouping import all_of, variants
from allranks.trace.cell import Call
from allranks.trace.entries.base import Frame

MOST_NOTES = 3  # of one kind, in a verdict
TIE = "The trace does not decide which side is wrong: either may need the change."


@dataclass(kw_only=True)
class Fault:
    culprits: tuple[int, ...] = ()
    calls: Mapping[int, Call] = field(default_factory=dict)  # by rank: the call at which the fault shows
    others: Sequence[int] = ()  # ranks that are involved without such a call
    site: Frame | None = None  # by default, that of the first call, culprits first
    group: int = 0  # with `position`, the collective at which the ranks diverge: a record's group and seq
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
    callers: Callers | None = None  # by default, those of the fault's calls


class Doing(NamedTuple):
    """What one rank does, in the terms of a `Side`."""

    what: str
    name: str = ""
    frame: Frame | None = None


def sides_doing(doings: Mapping[int, Doing]) -> list[Side]:
    """Group the ranks that do the same."""
    return [Side(ranks, *doing) for ranks, doing in variants(doings)]


def sides_of(calls: Mapping[int, Call], collective: int = 0) -> list[Side]:
    """Group ranks by their call. `collective` picks the one to show of a program's."""
    merged: dict[Hashable, list[int]] = defaultdict(list)
    doings: dict[Hashable, Doing] = {}
    for ranks, call in variants(calls, _identity):  # to describe each rank's call would be slow
        doing = Doing(call.describe(collective), call.name, call.frame)
        key = doing.what, doing.name, str(doing.frame), call.signature  # hosts may have the file in different places
        doings.setdefault(key, doing)
        merged[key].extend(ranks)
    return [Side(tuple(sorted(ranks)), *doings[key]) for key, ranks in merged.items()]


def _identity(call: Call) -> Hashable:
    return call.kind, call.signature, call.operation_id, call.site_id, call.group_id, call.peer, call.tag


def minority(groups: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """All ranks outside the largest group; none where no group is the largest."""
    if len(groups) < 2:
        return ()
    largest, *others = sorted(groups, key=len, reverse=True)
    if len(others[0]) == len(largest):
        return ()
    return tuple(sorted(all_of(others)))


def first_frame(calls: Iterable[Call]) -> Frame | None:
    """The line of the first call that has one."""
    for call in calls:
        if call.frame:
            return call.frame
    return None


def sentence(words: str) -> str:
    """Add a capital and a full stop."""
    return f"{words[:1].upper()}{words[1:]}."
