"""Count what a cell communicated. A launch stands for all collectives of its program, as often as its loops say."""

from __future__ import annotations

import functools
import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from allranks import ranges
from allranks.diagnosis.evidence import Evidence
from allranks.trace.cell import Cell, Events
from allranks.trace.masks import has_flag
from allranks.trace.records import Flag, Kind, State
from allranks.trace.tables import Group, Operation
from allranks.verbose import tolerate

_LOOP = re.compile(r"in (the condition of )?a loop(?: of ([0-9]{1,19}) step)?")
# Indexed by a record's kind, and by its state.
_COMMUNICATES = np.isin(np.arange(256), (Kind.COLLECTIVE, Kind.LOCAL, Kind.BARRIER, Kind.SEND, Kind.RECEIVE))
_HAS_BEGUN = np.isin(np.arange(256), (State.ENTERED, State.PENDING, State.DONE))


class Repeats(NamedTuple):
    """How often a launch runs one of its collectives."""

    times: int  # a loop of unknown length counts once, and a branch as taken
    in_open_loop: bool  # whose trip count is unknown
    in_branch: bool


class Participants(NamedTuple):
    """Who takes part in one collective of a program."""

    ranks: frozenset[int]
    joined: frozenset[int]  # those that meet another rank; the others' devices meet only each other


@dataclass(frozen=True, kw_only=True)
class Totals:
    """How much a cell communicated and compiled."""

    collectives: int = 0  # between ranks, on the rank that has most
    local_collectives: int = 0  # among one rank's own devices, likewise
    messages: int = 0  # sent by all ranks together
    compiles: int = 0  # on the rank that has most
    has_open_loops: bool = False  # around some of those collectives, as in `Repeats`
    has_branches: bool = False


@functools.lru_cache(maxsize=1024)
def repeats(context: str) -> Repeats:
    """Read a `Collective`'s context."""
    times = 1
    in_open_loop = False
    for is_condition, steps in _LOOP.findall(context):
        if not steps:
            in_open_loop = True
        elif is_condition:  # it runs once more than the body
            times *= int(steps) + 1
        else:
            times *= int(steps)
    return Repeats(times, in_open_loop, "in branch" in context)


@functools.lru_cache(maxsize=1024)
def participants(groups: str) -> Participants | None:
    """Read a `Collective`'s groups. None where the trace does not say."""
    with tolerate("read a collective's groups", ValueError):
        everyone: set[int] = set()
        joined: set[int] = set()
        for group in groups.split("|"):
            ranks = ranges.parse(group)
            everyone |= ranks
            if len(ranks) > 1:
                joined |= ranks
        return Participants(frozenset(everyone), frozenset(joined))
    return None


def takes_part(rank: int, groups: str) -> bool:
    """Whether a rank is in one of a `Collective`'s groups, or may be."""
    known = participants(groups)
    return known is None or rank in known.ranks


def stays_within(rank: int, groups: str) -> bool:
    """Whether a rank's devices are known to meet no other rank in a `Collective`'s groups."""
    known = participants(groups)
    return known is not None and rank not in known.joined


def is_alone(cell: Cell, group: Group) -> bool:
    """Whether a communicator has one of several ranks to itself."""
    return 1 == len(group.members) < cell.size


def communicating(events: Events) -> npt.NDArray[np.bool_]:
    """The program's own calls that have begun to move data. One that is held, was refused or failed has not."""
    begun = _COMMUNICATES[events["kind"]] & _HAS_BEGUN[events["state"]]
    mask: npt.NDArray[np.bool_] = begun & ~has_flag(events, Flag.ADDED | Flag.PEEK)
    return mask


def tally(evidence: Evidence) -> Totals:
    """Count the collectives, messages and compilations of a cell."""
    cell = evidence.cell
    operations: dict[int, Operation] = {}
    per_call: dict[int, Counter[str]] = {}
    between = _lost_positions(evidence)
    within: Counter[int] = Counter()
    alone = np.array([key for key, group in cell.tables.groups.items() if is_alone(cell, group)], np.uint64)
    messages = compiles = 0
    for rank, seen in cell.ranks.items():
        if not len(seen.events):  # as with each of the thousands of ranks in a log
            continue
        kinds, begun = seen.events["kind"], communicating(seen.events)
        messages += int(np.count_nonzero(begun & (kinds == Kind.SEND)))
        compiles = max(compiles, int(np.count_nonzero(kinds == Kind.COMPILE)))
        is_collective = begun & (kinds != Kind.SEND) & (kinds != Kind.RECEIVE)
        if len(alone):
            is_local = is_collective & np.isin(seen.events["group"], alone)
            within[rank] += int(np.count_nonzero(is_local))
            is_collective &= ~is_local
        keys, counts = np.unique(seen.events["operation"][is_collective], return_counts=True)
        for key, calls in zip(keys.tolist(), counts.tolist()):
            if key not in operations:
                operations[key] = cell.tables.operation(key)
                per_call[key] = _by_groups(operations[key])
            for groups, times in per_call[key].items():
                if not takes_part(rank, groups):
                    continue
                if stays_within(rank, groups):
                    within[rank] += calls * times
                else:
                    between[rank] += calls * times
    repeated: set[Repeats] = set()
    for operation in operations.values():
        repeated.update(repeats(collective.context) for collective in operation.collectives)
    return Totals(
        collectives=max(between.values(), default=0),
        local_collectives=max(within.values(), default=0),
        messages=messages,
        compiles=compiles,
        has_open_loops=any(each.in_open_loop for each in repeated),
        has_branches=any(each.in_branch for each in repeated),
    )


def _by_groups(operation: Operation) -> Counter[str]:
    """The number of collectives in one call, by their groups. An MPI call or a barrier is one."""
    if not operation.collectives:
        return Counter({"": 1})
    times: Counter[str] = Counter()
    for collective in operation.collectives:
        times[collective.groups] += repeats(collective.context).times
    return times


def _lost_positions(evidence: Evidence) -> Counter[int]:
    """By rank: the calls whose records are overwritten or unread. Each held a collective at least."""
    lost: Counter[int] = Counter()
    for alignment in evidence.alignments.values():
        for rank, track in alignment.tracks.items():
            lost[rank] += track.first - 1 - len(track.singles)
    return lost
