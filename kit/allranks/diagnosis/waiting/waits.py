"""The edges of the wait-for graph: for each open call, the ranks that must act before it can end."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from allranks.diagnosis.grouping import group_by
from allranks.diagnosis.pairing.alignment import Alignment, locate
from allranks.diagnosis.pairing.compilations import Compilations
from allranks.diagnosis.pairing.messages import Envelope, PairedMessages, asked_for, envelopes_of
from allranks.diagnosis.state.activity import activity
from allranks.diagnosis.state.lifecycle import is_exiting
from allranks.trace.cell import Call, Cell, RankCell
from allranks.trace.masks import has_flag
from allranks.trace.records import ANY, IN_ORDER, Flag, Kind, State
from allranks.trace.stacks import are_on_one_line

# A send or a broadcast may return unanswered, and a barrier may give up. After this long it evidently does not.
SHORT_WAIT_SECONDS = 2.0
_UNDER_WAY = (State.ENTERED, State.PENDING)


@dataclass(eq=False)
class Wait:
    call: Call
    seconds: float  # on the waiter's own clock
    missing: frozenset[int] = frozenset()  # who must act first; empty where all have entered
    either: bool = False  # any one of them is enough; the set may then hold the waiter, so that waiters can share it
    certain: bool = True  # nothing else can end it

    @property
    def rank(self) -> int:
        return self.call.rank

    @property
    def background(self) -> bool:
        return self.call.is_background

    @property
    def is_short(self) -> bool:
        return self.seconds < SHORT_WAIT_SECONDS


def calls_of(waits: Iterable[Wait]) -> dict[int, Call]:
    """By rank, the call of its last wait among these."""
    return {wait.call.rank: wait.call for wait in waits}


def position_of(wait: Wait) -> tuple[int, int]:
    """The group and position of a collective, which its members have in common."""
    return wait.call.group_id, wait.call.seq


class Waits:
    """What each rank is doing, and `all` open waits, the longest first. Those of dead ranks stand as at death."""

    def __init__(self, cell: Cell, alignments: dict[int, Alignment]) -> None:
        self.cell = cell
        self.alignments = alignments
        self.messages = PairedMessages(cell)
        self.compilations = Compilations(cell)
        self.activities = {rank: activity(cell, seen) for rank, seen in cell.ranks.items()}
        self.gone = _gone(cell)

        # Thousands of waits ask the same questions, and each answer takes a look at all ranks.
        self._missing: dict[tuple[int, int, bool], frozenset[int]] = {}
        self._asked_for: set[Envelope] = set()
        for now in self.activities.values():
            self._asked_for |= asked_for([*now.calls, *now.posted])
        self._present = functools.cache(lambda ranks: ranks - self.gone)
        self._any_threads = functools.cache(self._uses_threads)
        self.groups_by_program = functools.cache(self._groups_by_program)

        self.all = [*self._in_calls(), *self._in_compilations(), *self._at_the_end()]
        _count_from_last_arrival(self.all)
        self.all.sort(key=lambda wait: -wait.seconds)

    # Questions about a rank or a call

    def has_finished(self, rank: int, call: Call) -> bool:
        """Whether a rank has ended its cell without an error, so that it can never answer `call`."""
        cell = self.cell
        seen = cell.ranks.get(rank)
        if seen is None:
            return rank in cell.idle
        if not self._is_over_for(seen, call):
            return False
        if is_exiting(seen) and not (cell.recorded or cell.cut):  # a thread or exit hook may yet answer
            return False
        if seen.error or seen.stopped or seen.torn:
            return False
        return not any(own.state == State.REFUSED for own in self.activities[rank].calls)

    def finished_among(self, ranks: Iterable[int], call: Call) -> list[int]:
        """Those of `ranks` that have finished, and so can never answer `call`."""
        return [rank for rank in ranks if self.has_finished(rank, call)]

    def _is_over_for(self, seen: RankCell, call: Call) -> bool:
        if seen.is_in_last_barrier:
            return True
        # A launch is recorded before it is queued, but an MPI call only when its program reaches it.
        if call.is_launch and not self._is_made_at_exit(call):
            return seen.returned is not None
        return seen.ended

    def _is_made_at_exit(self, call: Call) -> bool:
        """Whether an exit hook or a thread made the call after the script's end. Its peers may yet run those too."""
        returned = self.cell.ranks[call.rank].returned
        if returned is None or not self.cell.is_whole_program:
            return False
        return call.start > returned.time

    def is_expected(self, send: Call) -> bool:
        """Whether an open receive would take a message."""
        return not self._asked_for.isdisjoint(envelopes_of(send))

    def has_completed_before(self, call: Call) -> bool:
        """Whether a rank has already exchanged a message with the same peer on this line."""
        events = self.cell.ranks[call.rank].events
        same = (events["state"] == State.DONE) & (events["kind"] == call.kind)
        if call.peer != ANY:
            same &= events["peer"] == call.peer
        for key in set(events["site"][same].tolist()):
            if are_on_one_line(self.cell.tables.site(key).stack, call.site.stack):
                return True
        return False

    def at_other_calls(self, call: Call) -> list[int]:
        """The members that reached the position of a collective with a different call. They are not `missing`."""
        alignment = self.alignments.get(call.group_id)
        if alignment is None or call.kind != Kind.COLLECTIVE:
            return []
        peers = alignment.calls_at(call.seq)
        return sorted(rank for rank, other in peers.items() if _are_different(other, call))

    def _groups_by_program(self, position: int) -> dict[int, list[frozenset[int]]]:
        """The groups whose members all launched one program at this position."""
        groups: dict[int, list[frozenset[int]]] = {}
        for alignment in self.alignments.values():
            programs = [call.operation.program for call in alignment.calls_at(position).values()]
            if len(programs) == len(alignment.members) and len(set(programs)) == 1:
                groups.setdefault(programs[0], []).append(alignment.members)
        return groups

    # The three kinds of wait

    def _in_calls(self) -> Iterator[Wait]:
        for now in self.activities.values():
            for call in now.calls:
                yield self._wait(call)

    def _in_compilations(self) -> Iterator[Wait]:
        """Waits for peers to compile the same program. None is certain: XLA waits only if it has something to tune."""
        for now in self.activities.values():
            call = now.compiling
            if call is None or call.flags & (Flag.SHARED | Flag.ALONE) != Flag.SHARED:
                continue
            if missing := self.compilations.missing(call.group.members, call.signature):
                seconds = self.cell.ranks[call.rank].seconds_since(call.start)
                yield Wait(call, seconds, missing, certain=False)

    def _at_the_end(self) -> Iterator[Wait]:
        """Waits of ranks that the guard let through an MPI collective. They cannot end until their peers make it."""
        for rank, seen in self.cell.ranks.items():
            if not seen.returned or seen.ended or seen.stopped or self.activities[rank].calls:
                continue
            was_let_through = seen.events["flags"] & (Flag.RELEASED | Flag.LAUNCH) == Flag.RELEASED
            for event in seen.events[was_let_through]:
                wait = self._wait(self.cell.call(rank, event))
                if wait.missing:
                    yield wait
                    break

    # Whom a call waits for

    def _wait(self, call: Call) -> Wait:
        seen = self.cell.ranks[call.rank]
        wait = Wait(call, seen.seconds_since(_began_to_wait(seen, call)), certain=not call.is_background)
        if call.is_meeting:
            self._for_members(wait)
        elif call.is_message:
            self._for_message(wait)
        elif call.kind == Kind.KEY:
            self._for_any(wait, self.cell.everyone)
            wait.certain = False
        return wait

    def _for_any(self, wait: Wait, ranks: frozenset[int]) -> None:
        wait.either = True
        wait.missing = self._present(ranks)
        if wait.missing <= {wait.rank}:  # all others are gone
            wait.missing = ranks - {wait.rank}

    def _for_message(self, wait: Wait) -> None:
        call = wait.call
        peers = call.group.members if call.peer == ANY else frozenset([call.peer])
        if self.cell.is_blind(call.group_id) or self._any_threads(peers):
            wait.certain = False
        if call.kind == Kind.SEND:
            self._for_receiver(wait, peers)
        else:
            self._for_sender(wait, peers)

    def _for_receiver(self, wait: Wait, peers: frozenset[int]) -> None:
        send = wait.call
        is_unwanted = self.messages.is_unreceived(send) and not self.is_expected(send)
        if is_unwanted or self.messages.probe_that_holds(send):
            wait.missing = peers
        if wait.is_short:
            wait.certain = False

    def _for_sender(self, wait: Wait, peers: frozenset[int]) -> None:
        receive = wait.call
        if self.messages.has_one_for(receive):
            return
        wait.missing = peers
        if wait.is_short and self.messages.may_have_missed_one(receive.rank):
            wait.certain = False
        if receive.peer == ANY:
            self._for_any(wait, peers)

    def _uses_threads(self, ranks: frozenset[int]) -> bool:
        for rank in ranks:
            seen = self.cell.ranks.get(rank)
            if seen and has_flag(seen.events, Flag.BACKGROUND).any():
                return True
        return False

    def _for_members(self, wait: Wait) -> None:
        call = wait.call
        wait.missing = self._missing_members(call)
        if next(iter(wait.missing), None) in self.cell.untraced:  # all of them are, or none
            wait.certain = False
        if call.state == State.ENTERED and _may_leave_early(call):
            if call.peer in wait.missing:
                wait.missing = frozenset([call.peer])
            if wait.is_short:
                wait.certain = False
        if call.kind == Kind.BARRIER and self._may_end_by_itself(wait):
            wait.certain = False

    def _missing_members(self, call: Call) -> frozenset[int]:
        key = call.group_id, call.seq, call.state in _UNDER_WAY
        if key not in self._missing:
            missing = frozenset(rank for rank in call.group.members if not self._has_reached(rank, call))
            # Blame a rank without a trace only where no other is missing.
            self._missing[key] = (missing - self.cell.untraced) or missing
        return self._missing[key]

    def _may_end_by_itself(self, wait: Wait) -> bool:
        """Whether another thread may yet get to a barrier, or its own limit may run out and the program go on."""
        barrier = wait.call
        if barrier.state == State.FAILED:
            return False
        if 0 < barrier.count <= 1000 * SHORT_WAIT_SECONDS:  # its limit, in milliseconds
            return True
        for rank in wait.missing:
            if rank in self.activities and self.activities[rank].background:
                return True
        return any(locate(self.cell, frame).catches_errors() for frame in barrier.site.frames)

    def _has_reached(self, rank: int, call: Call) -> bool:
        seen = self.cell.ranks.get(rank)
        if seen is None:
            return False
        if _has_no_place_in_order(call):
            return _has_made(seen, call)
        alignment = self.alignments.get(call.group_id)
        if alignment is None or alignment.reached(rank) < call.seq:
            return False
        # A launch that is queued behind another has not got there yet.
        running = self.activities[rank].device
        if running and call.is_launch and call.state in _UNDER_WAY:
            serial = alignment.tracks[rank].column("serial", call.seq, call.seq + 1)
            return bool(np.all(serial <= running.serial))
        return True


def _gone(cell: Cell) -> frozenset[int]:
    """The ranks that will make no more calls, by their own doing."""
    over = set()
    for rank, seen in cell.ranks.items():
        if seen.death or (seen.ended and not seen.stopped):
            over.add(rank)
    return frozenset((over - cell.untraced) | cell.idle)


def _began_to_wait(seen: RankCell, call: Call) -> int:
    events = seen.events
    if call.is_background:  # it holds nothing up while the rank does other work
        return int(max(events["start"].max(initial=seen.origin), events["end"].max(initial=seen.origin)))
    began = max(call.start, call.entered)
    if call.state == State.PENDING:  # it was queued until the launch before it completed
        launches_ended = events["end"][has_flag(events, Flag.LAUNCH)]
        return max(began, int(launches_ended.max(initial=0)))
    return began


def _count_from_last_arrival(waits: list[Wait]) -> None:
    """Where all members have entered a collective, let each one's wait begin when the last of them did."""
    entered = [wait for wait in waits if not wait.missing and wait.call.kind == Kind.COLLECTIVE]
    for together in group_by(entered, position_of).values():
        shortest = min(wait.seconds for wait in together)
        for wait in together:
            wait.seconds = shortest


def _are_different(a: Call, b: Call) -> bool:
    types = {a.element, b.element} - {0}  # 0 fits any
    return a.signature != b.signature or len(types) > 1


def _may_leave_early(call: Call) -> bool:
    """Whether it is a rooted or a neighbour collective, which need not wait for all members."""
    return call.peer >= 0 or call.flags & (Flag.RELEASABLE | Flag.LAUNCH) == Flag.RELEASABLE


def _has_no_place_in_order(call: Call) -> bool:
    """Whether no alignment covers the call."""
    return call.kind == Kind.BARRIER or (call.is_background and call.tag != IN_ORDER)


def _has_made(seen: RankCell, call: Call) -> bool:
    """Whether a rank has come as far in the call's group, in this cell or an earlier one."""
    earlier = seen.earlier[seen.earlier["state"] != State.REFUSED]
    for events in (seen.events, earlier):
        if np.any((events["group"] == call.group_id) & (events["seq"] >= call.seq)):
            return True
    return False
