"""See one cell through: watch its trace, stop it at a finding, and leave the ranks as usable as they can be."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future

from allranks.cluster.control.ranks import Ranks
from allranks.cluster.output.screens import Screen
from allranks.diagnosis.findings import Finding, Verdict
from allranks.diagnosis.verdict import diagnose
from allranks.diagnosis.waits import Evidence
from allranks.protocol.agent import CutCell, HaltMpi, Interrupt, ReleaseMpi, Sync, TakeStacks
from allranks.protocol.engine import CellResult
from allranks.trace.cell import Cell
from allranks.trace.entries import Cut, Return
from allranks.trace.records import Flag, Halt, Kind, State
from allranks.views.text import notice_text

NOTICE_SECONDS = 2.0
# After a finding, ranks that are still on their way decide which side is the majority.
GRACE_SECONDS = 3.0
UNDECIDED_GRACE_SECONDS = 15.0
COMPILE_GRACE_SECONDS = 60.0
_SETTLED_SECONDS = 0.2
_TICK_SECONDS = 0.03
_DIAGNOSIS_SHARE = 0.1  # of one core, at most


class Supervisor:
    def __init__(self, ranks: Ranks, number: int, futures: dict[int, Future[CellResult]], screen: Screen) -> None:
        self._ranks, self._agents, self._screen = ranks, ranks.agents, screen
        self.number, self._futures = number, futures
        self.interrupted = False  # set by a signal handler, or by another thread
        self._wake = threading.Event()
        self._stacks_due = NOTICE_SECONDS / 2
        for future in futures.values():
            future.add_done_callback(lambda _: self._wake.set())

    def supervise(self) -> None:
        """Returns when the cell is over, or has been stopped and cut."""
        reason = self._watch()
        if reason == "finding":
            self._let_settle()
        if reason:
            self._stop(reason)
        else:
            self._agents.order(self._futures, Sync())

    def cut(self, reason: str) -> None:
        self._agents.order(self._futures, CutCell(self.number, reason))
        with self._agents.changed:
            for rank, seen in self._agents.run.ranks.items():  # those whose agent is gone
                if rank in self._futures and not seen.of_cell(Cut, self.number):
                    self._agents.note(rank, Cut(self.number, seen.clock + 10**9, reason))

    def _unfinished(self) -> set[int]:
        return {rank for rank, future in self._futures.items() if not future.done()} - self._agents.dead

    def _nap(self) -> None:
        self._wake.wait(_TICK_SECONDS)
        self._wake.clear()

    def _look(self) -> tuple[Cell, Verdict]:
        cell = self._agents.cell(self.number)
        return cell, diagnose(cell)

    def _watch(self) -> str:
        notice, next_look = "", 0.0
        while self._unfinished():
            self._nap()
            if self.interrupted:
                return "interrupt"
            if not self._agents.stalled:
                notice, self._stacks_due = "", NOTICE_SECONDS / 2
            elif (began := time.monotonic()) >= next_look:
                _, verdict = self._look()
                next_look = began + (time.monotonic() - began) / _DIAGNOSIS_SHARE
                if _calls_for_a_stop(verdict):
                    return "finding" if verdict.findings[0].waited is None else "timeout"
                self._release(verdict)
                notice = self._notice(verdict)
            self._screen.update(notice)
        return ""

    def _notice(self, verdict: Verdict) -> str:
        suspected = verdict.suspicion.waited or 0 if verdict.suspicion else 0
        waited = max([suspected, *(waiting.seconds for waiting in verdict.waiting)])
        if waited >= self._stacks_due:
            self._stacks_due = min(2 * waited, waited + 30)
            self._agents.order(self._unfinished(), TakeStacks(), seconds=0)
        return notice_text(verdict) if waited >= NOTICE_SECONDS else ""

    def _release(self, verdict: Verdict) -> None:
        for call in verdict.release:
            if call.flags & Flag.LAUNCH:
                self._ranks.arbiter.release(call.rank, self.number, call.group_id, call.seq)
            else:
                self._agents.order([call.rank], ReleaseMpi(call.serial))

    def _halt(self) -> None:
        """Refuse all held and later calls, without refusing one rank a call that another has entered."""
        self._ranks.arbiter.close_cell(self.number)
        if self._ranks.options.runtime == "mpi":
            # MPI ranks vote among themselves. Stop new votes, and let those that can succeed do so, first.
            self._agents.order(self._futures, HaltMpi(Halt.FREEZE))
            self._until(lambda: not _is_voting(Evidence(self._agents.cell(self.number, past_cut=True))), 2.0)
            self._agents.order(self._futures, HaltMpi(Halt.CANCEL))

    def _let_settle(self) -> None:
        """Refuse the ranks at the divergence at once, and give the others a moment to show their side."""
        began = time.monotonic()
        deadline = began + GRACE_SECONDS
        while not self.interrupted:
            self._agents.order(self._futures, Sync())
            cell, verdict = self._look()
            evidence = Evidence(cell)
            self._release(verdict)
            for finding in verdict.findings:
                self._refuse(finding, evidence)
            waiting = {w.rank for w in evidence.live_waits if w.seconds > _SETTLED_SECONDS and not w.background}
            moving = self._unfinished() - self._agents.silent - (set() if verdict.release else waiting)
            if any(now.compiling for rank, now in evidence.activities.items() if rank in moving):
                longest = min(COMPILE_GRACE_SECONDS, cell.timeout or COMPILE_GRACE_SECONDS)
                deadline = min(time.monotonic(), began + longest) + GRACE_SECONDS
            if any(_could_turn(finding, moving) for finding in verdict.findings[:1]):
                deadline = max(deadline, began + min(UNDECIDED_GRACE_SECONDS, cell.timeout or UNDECIDED_GRACE_SECONDS))
            if not moving or time.monotonic() > deadline:
                return
            self._screen.update(notice_text(verdict) if time.monotonic() > began + _SETTLED_SECONDS else "")
            self._nap()

    def _refuse(self, finding: Finding, evidence: Evidence) -> None:
        """Only calls that can never succeed, so that no peer can have been told to go."""
        failed = finding.cause in ("error", "crash")
        for wait in evidence.live_waits:
            call = wait.call
            if (
                finding.marks.get(call.rank) != call.start
                or call.state == State.REFUSED
                or (failed and not wait.missing)
            ):
                continue
            if not (call.flags & Flag.LAUNCH or call.kind in (Kind.BARRIER, Kind.KEY)):
                self._agents.order([call.rank], HaltMpi(Halt.CANCEL), seconds=0)
            elif call.state == State.HELD:
                self._ranks.arbiter.refuse(call.rank, self.number, call.group_id, call.seq)

    def _can_still_end(self) -> bool:
        """Whether some unfinished rank is not stuck inside a real collective."""
        inside = {
            wait.rank
            for wait in Evidence(self._agents.cell(self.number, past_cut=True)).live_waits
            if wait.call.state in (State.ENTERED, State.PENDING) and not wait.background
            if wait.call.kind not in (Kind.KEY, Kind.SEND, Kind.RECEIVE) and wait.seconds > _SETTLED_SECONDS
            if wait.call.state == State.ENTERED or not self._agents.run.ranks[wait.rank].of_cell(Return, self.number)
        }
        return bool(self._unfinished() - inside - self._agents.silent)

    def _stop(self, reason: str) -> None:
        if reason != "finding":
            suspect = next(filter(None, [*(verdict := self._look()[1]).findings, verdict.suspicion]), None)
            native = reason == "timeout" and bool(suspect and suspect.cause == "runtime")
            self._agents.order(self._unfinished(), TakeStacks(native), seconds=12 if native else 3)
        self.cut(reason)
        self._halt()
        # A rank that was just told to go must enter: an interrupt now would leave its peers alone in there.
        self._until(lambda: not _about_to_enter(self._agents.cell(self.number, past_cut=True), self._unfinished()), 1.0)
        self._agents.order(self._unfinished(), Interrupt())
        self._until(lambda: not self._can_still_end(), 2.0)

    def _until(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while True:
            self._agents.order(self._futures, Sync())
            if condition() or time.monotonic() > deadline:
                return
            self._nap()


def _calls_for_a_stop(verdict: Verdict) -> bool:
    """A failed rank stops the others only once they wait for it: until then they may be saving their work."""
    if not verdict.findings:
        return False
    finding = verdict.findings[0]
    return finding.cause not in ("error", "crash") or any(
        set(finding.culprits) & set(waiting.awaited) or (not waiting.awaited and waiting.seconds > NOTICE_SECONDS)
        for waiting in verdict.waiting
    )


def _could_turn(finding: Finding, moving: set[int]) -> bool:
    """Whether the ranks that are still on their way could change who the culprits are."""
    largest, second, *_ = sorted([0, 0, *(len(set(side.ranks) - moving) for side in finding.sides)], reverse=True)
    return bool(finding.position) and len(moving - finding.marks.keys()) >= max(1, largest - second)


def _is_voting(evidence: Evidence) -> bool:
    """Whether all members have voted on some MPI collective, and one has yet to see the result."""
    for wait in evidence.live_waits:
        call = wait.call
        lane = evidence.lanes.get(call.group_id) if call.state == State.HELD and not wait.missing else None
        if lane and all(other.state != State.REFUSED for other in lane.calls_at(call.seq).values()):
            return True
    return False


def _about_to_enter(cell: Cell, ranks: Iterable[int]) -> bool:
    waits = Evidence(cell).live_waits
    fresh = (
        w
        for w in waits
        if w.call.state == State.HELD or (w.call.state == State.ENTERED and w.seconds < _SETTLED_SECONDS)
    )
    return any(wait.rank in set(ranks) for wait in fresh)
