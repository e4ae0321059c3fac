"""The edges of the wait-for graph: for each open call, the ranks that must act before it can end."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from allranks.diagnosis.pairing.alignment import Alignment, locate
from allranks.diagnosis.pairing.compilations import Compilations
from allranks.diagnosis.pairing.messages import PairedMessages, accepts
from allranks.diagnosis.state.activity import Activity, activity
from allranks.diagnosis.state.lifecycle import is_exiting
from allranks.trace.cell import Call, Cell
from allranks.trace.records import ANY, IN_ORDER, Flag, Kind, State
from allranks.trace.tables import Site

# A send or a broadcast may return unanswered, and a barrier may give up. After this long it evidently does not.
SHORT_WAIT_SECONDS = 2.0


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
        return bool(self.call.flags & Flag.BACKGROUND)


class Waits:
    """What each rank is doing, and `all` open waits, the longest first. Those of dead ranks stand as at death."""

    def __init__(self, cell: Cell, alignments: dict[int, Alignment]) -> None:
        self.cell, self.alignments, self.messages = cell, alignments, PairedMessages(cell)
        self.activities = {rank: activity(cell, seen) for rank, seen in cell.ranks.items()}
        over = {rank for rank, seen in cell.ranks.items() if seen.death or (seen.ended and not seen.stopped)}
        self.gone = frozenset(over - cell.untraced | cell.idle)  # they will make no more calls, by their own doing
        self._missing: dict[tuple[int, int, bool], frozenset[int]] = {}
        self._present = functools.cache(lambda ranks: ranks - self.gone)
        self.groups_by_program = functools.cache(self._groups_by_program)
        self._any_threads = functools.cache(self._uses_threads)
        self.compilations = Compilations(cell)
        self.all = [self._wait(call) for now in self.activities.values() for call in now.calls]
        self.all += self._in_compilations()
        self.all += self._at_the_end()
        # Where all have entered, the wait began when the last one did.
        entered = [wait for wait in self.all if not wait.missing and wait.call.kind == Kind.COLLECTIVE]
        latest = {(w.call.group_id, w.call.seq): w.seconds for w in sorted(entered, key=lambda w: -w.seconds)}
        for wait in entered:
            wait.seconds = latest[wait.call.group_id, wait.call.seq]
        self.all.sort(key=lambda wait: -wait.seconds)

    def has_finished(self, rank: int, call: Call) -> bool:
        """Whether a rank has ended its cell without an error, so that it can never answer `call`."""
        seen = self.cell.ranks.get(rank)
        if seen is None:
            return rank in self.cell.idle
        # A launch is recorded before it is queued, but an MPI call only when its program reaches it.
        is_answered_by_script = call.flags & Flag.LAUNCH and not self._is_made_at_exit(call)
        over = (seen.returned if is_answered_by_script else seen.ended) or seen.is_in_last_barrier
        if is_exiting(seen) and not (self.cell.recorded or self.cell.cut):  # a thread or exit hook may yet answer
            return False
        refused = any(own.state == State.REFUSED for own in self.activities[rank].calls)
        return bool(over) and not (seen.error or seen.stopped or seen.torn or refused)

    def _is_made_at_exit(self, call: Call) -> bool:
        """By an exit hook or a thread, which its peers may yet run too."""
        returned = self.cell.ranks[call.rank].returned
        return self.cell.is_whole_program and returned is not None and call.start > returned.time

    def has_completed_before(self, call: Call) -> bool:
        """Whether a rank has already exchanged a message with the same peer on this line."""
        events = self.cell.ranks[call.rank].events
        same = (events["state"] == State.DONE) & (events["kind"] == call.kind)
        sites = set(events["site"][same & ((events["peer"] == call.peer) | (call.peer == ANY))].tolist())
        return call.frame is not None and any(
            self.cell.tables.sites.get(key, Site()).frames[:1] == (call.frame,) for key in sites
        )

    def at_other_calls(self, call: Call) -> list[int]:
        """The members that reached the position of a collective with a different call. They are not `missing`."""
        alignment = self.alignments.get(call.group_id)
        if alignment is None or call.kind != Kind.COLLECTIVE:
            return []

        def differs(other: Call) -> bool:
            types = {other.element, call.element} - {0}  # 0 fits any
            return other.signature != call.signature or len(types) > 1

        return sorted(rank for rank, other in alignment.calls_at(call.seq).items() if differs(other))

    def _groups_by_program(self, position: int) -> dict[int, list[frozenset[int]]]:
        """The groups whose members all launched one program at this position."""
        groups: dict[int, list[frozenset[int]]] = {}
        for alignment in self.alignments.values():
            programs = [call.operation.program for call in alignment.calls_at(position).values()]
            if len(programs) == len(alignment.members) and len(set(programs)) == 1:
                groups.setdefault(programs[0], []).append(alignment.members)
        return groups

    def _wait(self, call: Call) -> Wait:
        seconds = self.cell.ranks[call.rank].seconds_since(self._since(call))
        wait = Wait(call, seconds, certain=not call.flags & Flag.BACKGROUND)
        if call.kind in (Kind.SEND, Kind.RECEIVE):
            self._for_message(wait)
        elif call.kind == Kind.KEY:
            self._for_any(wait, self.cell.everyone)
            wait.certain = False
        elif call.kind in (Kind.COLLECTIVE, Kind.BARRIER):
            self._for_members(wait)
        return wait

    def _in_compilations(self) -> Iterator[Wait]:
        """None of these is certain: XLA waits only if it has something to tune."""
        for call in filter(None, (now.compiling for now in self.activities.values())):
            if call.flags & Flag.SHARED and not call.flags & Flag.ALONE:
                missing = self.compilations.missing(call.group.members, call.signature)
                if missing:
                    yield Wait(call, self.cell.ranks[call.rank].seconds_since(call.start), missing, certain=False)

    def _at_the_end(self) -> Iterator[Wait]:
        """A rank that the guard let through an MPI collective cannot end its cell until its peers have made it too."""
        for rank, seen in self.cell.ranks.items():
            if seen.returned and not (seen.ended or seen.stopped or self.activities[rank].calls):
                early = seen.events[seen.events["flags"] & (Flag.RELEASED | Flag.LAUNCH) == Flag.RELEASED]
                waits = (self._wait(self.cell.call(rank, event)) for event in early)
                if first := next((wait for wait in waits if wait.missing), None):
                    yield first

    def _since(self, call: Call) -> int:
        seen = self.cell.ranks[call.rank]
        events = seen.events
        if call.flags & Flag.BACKGROUND:  # it holds nothing up while the rank does other work
            return int(max(events["start"].max(initial=seen.origin), events["end"].max(initial=seen.origin)))
        if call.state == State.PENDING:  # it was queued until the launch before it completed
            return max(call.start, call.entered, int(events["end"][events["flags"] & Flag.LAUNCH > 0].max(initial=0)))
        return max(call.start, call.entered)

    def _for_any(self, wait: Wait, ranks: frozenset[int]) -> None:
        present = self._present(ranks)
        wait.either = True
        wait.missing = ranks - {wait.rank} if present <= {wait.rank} else present

    def _for_message(self, wait: Wait) -> None:
        call = wait.call
        peers = call.group.members if call.peer == ANY else frozenset([call.peer])
        wait.certain &= not self.cell.is_blind(call.group_id) and not self._any_threads(peers)
        if call.kind == Kind.SEND:
            now = self.activities.get(call.peer, Activity())
            if self.messages.is_unreceived(call) and not any(accepts(c, call) for c in [*now.calls, *now.posted]):
                wait.missing = peers
            wait.certain &= wait.seconds >= SHORT_WAIT_SECONDS
        elif not any(accepts(call, send) for send in self.messages.sent_to(call.rank)):
            wait.missing = peers
            wait.certain &= wait.seconds >= SHORT_WAIT_SECONDS or not self.messages.may_have_missed_one(call.rank)
            if call.peer == ANY:
                self._for_any(wait, peers)

    def _uses_threads(self, ranks: frozenset[int]) -> bool:
        traced = (self.cell.ranks[rank] for rank in ranks if rank in self.cell.ranks)
        return any((seen.events["flags"] & Flag.BACKGROUND).any() for seen in traced)

    def _for_members(self, wait: Wait) -> None:
        call = wait.call
        key = call.group_id, call.seq, call.state in (State.ENTERED, State.PENDING)
        if key not in self._missing:
            missing = frozenset(rank for rank in call.group.members if not self._has_reached(rank, call))
            # Blame a rank without a trace only where no other is missing.
            self._missing[key] = missing - self.cell.untraced or missing
        wait.missing = self._missing[key]
        wait.certain &= next(iter(wait.missing), None) not in self.cell.untraced  # all of them are, or none
        may_leave_early = call.peer >= 0 or (call.flags & Flag.RELEASABLE and not call.flags & Flag.LAUNCH)
        if may_leave_early and call.state == State.ENTERED:  # a rooted or neighbour collective need not wait for all
            if call.peer in wait.missing:
                wait.missing = frozenset([call.peer])
            wait.certain &= wait.seconds >= SHORT_WAIT_SECONDS
        if call.kind == Kind.BARRIER and call.state != State.FAILED:
            # Another thread may yet get to it, or its own limit may run out and the program go on.
            threads = any(self.activities[rank].background for rank in wait.missing if rank in self.activities)
            caught = any(locate(self.cell, frame).catches_errors() for frame in call.site.frames)
            wait.certain &= not (threads or caught or 0 < call.count <= 1000 * SHORT_WAIT_SECONDS)

    def _has_reached(self, rank: int, call: Call) -> bool:
        seen = self.cell.ranks.get(rank)
        if seen is None:
            return False
        if call.kind == Kind.BARRIER or (call.flags & Flag.BACKGROUND and call.tag != IN_ORDER):
            parts = seen.events, seen.earlier[seen.earlier["state"] != State.REFUSED]
            return any(np.any((events["group"] == call.group_id) & (events["seq"] >= call.seq)) for events in parts)
        alignment = self.alignments.get(call.group_id)
        if alignment is None or alignment.reached(rank) < call.seq:
            return False
        # A launch that is queued behind another has not got there yet.
        ahead = self.activities[rank].device
        if ahead and call.flags & Flag.LAUNCH and call.state in (State.ENTERED, State.PENDING):
            return bool(np.all(alignment.tracks[rank].column("serial", call.seq, call.seq + 1) <= ahead.serial))
        return True
