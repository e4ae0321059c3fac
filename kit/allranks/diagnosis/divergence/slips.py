"""Find where the messages between two ranks began to pair with the wrong calls.

A message that is left out once does not hang: the next one takes its place, and so on, until the last is missed.
Which lines belong together is not known beforehand, since a send and its receive may well stand on different ones. So
this looks for the calls without which the lines would pair in the fewest ways.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from allranks.diagnosis.faults import Fault
from allranks.diagnosis.forks import Place, shared_depth
from allranks.diagnosis.pairing.alignment import place_of
from allranks.diagnosis.pairing.callers import as_launched, without_callers
from allranks.diagnosis.pairing.messages import Queue
from allranks.trace.cell import Call, Cell, Events
from allranks.trace.masks import has_flag
from allranks.trace.records import Flag, Kind

_MOST_LEFT_OUT = 8  # in a row, as when a wrapper with several messages is skipped
_MOST_CANDIDATES = 64
_USUAL = 3  # lines that pair this often belong together

Pair = tuple[Place, Place]


class MessageSlip(NamedTuple):
    """A call that the other rank lacks, and the call of that rank with which it paired instead."""

    extra: Call
    met: Call
    rightful: Call  # of the extra call's rank, and from the line that belongs with `met`
    skipped: Call | None  # of the other rank, from the line that it has passed over. None if it kept to its order.

    @property
    def turn(self) -> tuple[Call, Call]:
        """A call from the line that ran once too often or too seldom, and one from the line that comes after it."""
        if self.skipped:
            return self.skipped, self.met
        return self.extra, self.rightful


@dataclass(kw_only=True)
class Slipped(Fault):
    """A fault whose `calls` are those at which it shows, and whose `origin` those at which it began."""

    slip: MessageSlip  # of several, that of the lowest rank
    origin: dict[int, Call]
    issuers: tuple[int, ...]  # the ranks that have the extra calls
    symptom: Call | None  # the call that has no answer; none where the slip itself has failed


class _End:
    """One rank's calls in a queue of messages."""

    def __init__(self, cell: Cell, rank: int, rows: list[int]) -> None:
        self._cell, self._rank = cell, rank
        self._events = cell.ranks[rank].events[rows]
        self._launches = _launch_sites(cell.ranks[rank].events, self._events)

    def __len__(self) -> int:
        return len(self._events)

    def call(self, index: int) -> Call:
        call = self._cell.call(self._rank, self._events[index])
        if self._launches is None:
            call.site = without_callers(self._cell, call)
            return call
        return as_launched(self._cell, {self._rank: call})[self._rank]

    @functools.cached_property
    def places(self) -> list[Place]:
        launches = [0] * len(self) if self._launches is None else self._launches.tolist()
        known: dict[tuple[int, int], Place] = {}
        places = []
        for index, key in enumerate(zip(self._events["site"].tolist(), launches)):
            if key not in known:
                known[key] = place_of(self._cell, self.call(index).site)
            places.append(known[key])
        return places


def _launch_sites(events: Events, messages: Events) -> np.ndarray | None:
    """For each message of mpi4jax the site of the launch that ran it, and 0 for others. None if launches overlap."""
    sites = np.zeros(len(messages), np.uint64)
    if not has_flag(messages, Flag.IN_PROGRAM).any():  # each tag has a queue, and a look at all events for each is slow
        return sites
    launches = events[events["kind"] == Kind.PROGRAM]
    latest = np.searchsorted(launches["start"], messages["start"], side="right") - 1
    is_in_program = has_flag(messages, Flag.IN_PROGRAM) & (latest >= 0)
    if not is_in_program.any():
        return sites
    ends = np.where(launches["end"] > 0, launches["end"], np.iinfo(np.int64).max)
    earlier_ones_ended = np.concatenate([[0], np.maximum.accumulate(ends)])[latest]
    if (earlier_ones_ended > np.maximum(messages["start"], messages["end"]))[is_in_program].any():
        return None
    sites[is_in_program] = launches["site"][latest[is_in_program]]
    return sites


def _ends(cell: Cell, queue: Queue) -> tuple[_End, _End]:
    return _End(cell, queue.route.source, queue.sends), _End(cell, queue.route.target, queue.receives)


def slip_before_surplus(cell: Cell, queue: Queue) -> MessageSlip | None:
    """The slip that has left one end of a queue with more calls than the other."""
    if len(queue.sends) == len(queue.receives):
        return None
    short, long = sorted(_ends(cell, queue), key=len)
    if not (all(short.places) and all(long.places)):
        return None
    pairs = list(zip(long.places, short.places))
    least, found = _disorder(pairs), None
    for index, left_out in _candidates(long.places, short.places):
        mended = [*pairs[:index], *zip(long.places[index + left_out :], short.places[index:])]
        if _disorder(mended) < least and _belongs_together(mended, index, instead_of=pairs[index]):
            least = _disorder(mended)
            found = _slip(long, short, index, rightful=index + left_out)
    return found


def _slip(long: _End, short: _End, index: int, rightful: int) -> MessageSlip:
    skipped = None
    if _keeps_its_order(long.places, index) and not _keeps_its_order(short.places, index):
        skipped = short.call(long.places.index(long.places[index]))
    return MessageSlip(long.call(index), short.call(index), long.call(rightful), skipped)


def _candidates(long: Sequence[Place], short: Sequence[Place]) -> Iterator[tuple[int, int]]:
    """Each index at which two lines pair for the first time, with each number of calls that may be extra there."""
    firsts: dict[Pair, int] = {}
    for index, pair in enumerate(zip(long, short)):
        firsts.setdefault(pair, index)
    seen: set[int] = set()
    for index in firsts.values():
        if len(seen) == _MOST_CANDIDATES:
            return
        for left_out in range(1, min(_MOST_LEFT_OUT + 1, len(long) - index)):
            pair = long[index + left_out], short[index]
            if firsts.get(pair, index) < index or _distance(pair) < _distance((long[index], short[index])):
                seen.add(index)
                yield index, left_out
                break


def _belongs_together(pairs: Sequence[Pair], index: int, instead_of: Pair) -> bool:
    """Whether the two calls of a pair share more of their stacks than those of another, or pair as a rule."""
    pair = pairs[index]
    return _distance(pair) < _distance(instead_of) or Counter(pairs)[pair] >= _USUAL


def _disorder(pairs: Sequence[Pair]) -> int:
    return sum(map(_distance, set(pairs)))


def _distance(pair: Pair) -> int:
    """In how many frames two stacks differ, from where they diverge."""
    return max(map(len, pair)) - shared_depth(pair)


def slip_at_misfit(cell: Cell, queue: Queue, send: Call) -> MessageSlip | None:
    """The slip at which a message met a receive that it does not fit, if each line had another partner until then."""
    serials = cell.ranks[send.rank].events["serial"][queue.sends[: len(queue.receives)]].tolist()
    if send.serial not in serials:
        return None
    index = serials.index(send.serial)
    sender, receiver = _ends(cell, queue)
    if (sender.places[index], receiver.places[index]) in zip(sender.places[:index], receiver.places):
        return None
    if not all(end.places[index] in end.places[:index] for end in (sender, receiver)):
        return None
    for ours, theirs in ((sender, receiver), (receiver, sender)):
        if _keeps_its_order(ours.places, index) and not _keeps_its_order(theirs.places, index):
            return _slip(ours, theirs, index, rightful=theirs.places.index(theirs.places[index]))
    return None


def _keeps_its_order(places: Sequence[Place], index: int) -> bool:
    """Whether a call has followed the one before it earlier too."""
    return (places[index - 1], places[index]) in itertools.pairwise(places[:index])
