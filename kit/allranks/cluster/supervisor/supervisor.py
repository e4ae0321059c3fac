"""See one cell through: watch its trace, stop it at a finding, and leave the ranks as usable as they can be."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from allranks.cluster.links.ranks import Ranks
from allranks.cluster.output.screens import Background, Screen
from allranks.cluster.supervisor.debuggers import Debuggers
from allranks.cluster.supervisor.prompt import Prompt, Quit
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import Cause
from allranks.diagnosis.findings import Finding, Verdict
from allranks.diagnosis.pairing.digests import settled_disputes
from allranks.diagnosis.state.activity import seconds_without_progress
from allranks.diagnosis.state.lifecycle import is_exiting, waits_on_locks
from allranks.diagnosis.verdict import diagnose
from allranks.diagnosis.waiting.graph import WaitGraph
from allranks.diagnosis.waiting.holds import to_let_through
from allranks.diagnosis.waiting.waits import SHORT_WAIT_SECONDS, Wait
from allranks.english import label
from allranks.protocol.agent import (
    ClosePrompt,
    CompileAlone,
    CutCell,
    HaltMpi,
    Insist,
    Interrupt,
    ReleaseMpi,
    RestartWaits,
    Sync,
    TakeStacks,
)
from allranks.protocol.engine import CellResult
from allranks.trace.entries import Cut, NanMessage, Return
from allranks.trace.records import Flag, Halt, Kind, State
from allranks.views.text import NOTICE_SECONDS, notice_text

# After a finding, ranks that are still on their way decide which side is the majority.
GRACE_SECONDS = 3.0
UNDECIDED_GRACE_SECONDS = 15.0
COMPILE_GRACE_SECONDS = 60.0
_SETTLED_SECONDS = 0.2
_ALONE_SECONDS = 0.3  # a small program with nothing to tune is ready by then, and need not be compiled twice
_TICK_SECONDS = 0.03
_STACK_SECONDS = 3.0  # between the stacks that are taken during a wait
_STACK_SHARE = 0.02  # or this share of a very long wait, since they all stay in the trace
_DIAGNOSIS_SHARE = 0.1  # of one core, at most


class Supervisor:
    """Diagnoses one running cell whenever a rank sits in a call, and acts on the verdict and its wait-for graph."""

    def __init__(
        self,
        ranks: Ranks,
        number: int,
        futures: dict[int, Future[CellResult]],
        screen: Screen,
        flush: Callable[[], None],
    ) -> None:
        self._ranks, self._agents, self._screen = ranks, ranks.agents, screen
        self.number, self._futures = number, futures
        self.interrupted = False  # set by a signal handler, or by another thread
        self._failed_at: float | None = None  # when a rank was first seen to have raised or died
        self._returned_at = math.inf  # when a rank was first seen to have come to the end of its code
        self._wake = threading.Event()
        self._stacks_due = NOTICE_SECONDS / 2
        self._debuggers = Debuggers(ranks, number, futures)
        self._prompt = Prompt(self._debuggers, screen, flush)
        for future in futures.values():
            future.add_done_callback(lambda _: self._wake.set())

    def supervise(self) -> None:
        """Returns when the cell is over, or has been stopped and cut."""
        reason = self._watch()
        if reason == "finding" and not self._debuggers.are_active:
            self._agents.order(self._unfinished(), ClosePrompt(stops_cell=False), seconds=0)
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
        return self._debuggers.unfinished

    def _nap(self) -> None:
        self._wake.wait(_TICK_SECONDS)
        self._wake.clear()

    def _look(self) -> Verdict:
        return diagnose(self._agents.cell(self.number))

    def _graph_now(self) -> WaitGraph:
        """With what the ranks did after the cut."""
        return Evidence(self._agents.cell(self.number, past_cut=True)).graph

    def _watch(self) -> str:
        """Returns the reason to stop the cell, or nothing once it has ended by itself."""
        notice, next_look, cost = "", 0.0, 0.0
        while self._unfinished():
            self._nap()
            if self._debuggers.are_active and (reason := self._attend_the_prompt()):
                return reason
            if self.interrupted:
                return "interrupt"
            began = time.monotonic()
            self._note_endings(began)
            lags = began - self._returned_at > NOTICE_SECONDS / 2
            if not (self._agents.stalled or self._failed_at or lags):
                notice, self._stacks_due = "", NOTICE_SECONDS / 2
            elif began >= next_look:
                verdict = self._look()
                last_cost, cost = cost, time.monotonic() - began
                next_look = began + min(last_cost, cost) / _DIAGNOSIS_SHARE  # one slow look may have been an import
                if reason := self._reason_to_stop(verdict):
                    return reason
                self._release(verdict)
                notice = self._notice(verdict)
            self._screen.update(notice)
        return ""

    def _attend_the_prompt(self) -> str:
        """Nothing is diagnosed while a rank is paused, and its peers' waits start anew afterwards."""
        try:
            self._prompt.run(lambda: self.interrupted or self._has_died())
        except Quit:
            self.interrupted = True
        except EOFError:
            self._screen.say("There is no standard input for a prompt, so the ranks go on past their breakpoints.\n")
            self._agents.order(self._futures, ClosePrompt(stops_cell=False))
            self._debuggers.forget()
        self._agents.order(self._futures, RestartWaits())
        self._failed_at, self._returned_at = None, math.inf
        return "finding" if self._has_died() else ""

    def _has_died(self) -> bool:
        return not self._agents.dead.isdisjoint(self._futures)

    def _note_endings(self, now: float) -> None:
        with self._agents.changed:
            endings = [seen.of_cell(Return, self.number) for seen in self._agents.run.ranks.values()]
            has_nan = any(seen.of_cell(NanMessage, self.number) for seen in self._agents.run.ranks.values())
        if any(endings):
            self._returned_at = min(self._returned_at, now)
        has_raised = any(ending and ending.error for ending in endings)
        if self._failed_at is None and (has_raised or has_nan or self._has_died()):
            self._failed_at = now

    def _reason_to_stop(self, verdict: Verdict) -> str:
        """After a failure the others may be saving their work, so they run on until they wait, or until the timeout."""
        cell, graph = verdict.evidence.cell, verdict.evidence.graph
        for finding in verdict.findings:
            if not _is_failure(finding):
                return "finding" if finding.waited is None else "timeout"
            held_up = (wait for rank in finding.marks for wait in graph.by_rank.get(rank, []))
            if any(wait.missing or graph.stalled(wait) > NOTICE_SECONDS for wait in held_up):
                return "finding"
        if verdict.findings and cell.timeout and self._failed_at:
            quiet = (seconds_without_progress(cell.ranks[rank]) for rank in self._unfinished() & cell.ranks.keys())
            if min([time.monotonic() - self._failed_at, *quiet]) > cell.timeout:
                return "timeout"
        return ""

    def _notice(self, verdict: Verdict) -> str:
        waited = max((waiting.seconds for waiting in verdict.waiting), default=0.0)
        stalled = verdict.suspicion.waited if verdict.suspicion else None
        if not verdict.waiting and self._has_lingerers(verdict):
            stalled = time.monotonic() - self._returned_at
        if stalled and stalled >= self._stacks_due:
            self._stacks_due = stalled + min(stalled, max(_STACK_SECONDS, stalled * _STACK_SHARE))
            self._agents.order(self._unfinished(), TakeStacks(), seconds=0)
        return self._notice_text(verdict) if max(waited, stalled or 0) >= NOTICE_SECONDS else ""

    def _has_lingerers(self, verdict: Verdict) -> bool:
        """Whether some ranks have ended their code, while others are still in theirs, or in their exit."""
        ranks = verdict.evidence.cell.ranks.values()
        has_returned = {seen.returned is not None for seen in ranks}
        return len(has_returned) > 1 or any(map(is_exiting, ranks))

    def _notice_text(self, verdict: Verdict) -> str:
        return notice_text(verdict, "`%ranks recover`" if isinstance(self._screen, Background) else "Interrupt")

    def _release(self, verdict: Verdict) -> None:
        arbiter, graph = self._ranks.arbiter, verdict.evidence.graph
        held = {(w.call.group_id, w.call.seq): w.call for w in graph.live if w.call.state == State.HELD}
        for group, position in settled_disputes(verdict.evidence.cell):
            call = held.get((group, position))
            if call and all(finding.group != group for finding in verdict.findings):
                arbiter.accept(call.rank, group, call.serial)
        for wait in _may_go_alone(graph):
            if wait.seconds > _ALONE_SECONDS:
                self._agents.order([wait.rank], CompileAlone(wait.call.serial))
        for call in graph.releasable if verdict.findings else to_let_through(graph):
            if call.flags & Flag.LAUNCH:
                arbiter.release(call.rank, call.group_id, call.serial)
            else:
                self._agents.order([call.rank], ReleaseMpi(call.serial))

    def _halt(self) -> None:
        """Refuse all held and later calls, without refusing one rank a call that another has entered."""
        self._ranks.arbiter.close_cell(self.number)
        if self._ranks.options.runtime == "mpi":
            # MPI ranks vote among themselves. Stop new votes, and let those that can succeed do so, first.
            self._agents.order(self._futures, HaltMpi(Halt.FREEZE))
            self._until(lambda: not _is_voting(self._graph_now()), 2.0)
            self._agents.order(self._futures, HaltMpi(Halt.CANCEL))

    def _let_settle(self) -> None:
        """Refuse the ranks at the divergence at once, and give the others a moment to show their side."""
        began = time.monotonic()
        deadline = began + GRACE_SECONDS
        while not self.interrupted:
            self._agents.order(self._futures, Sync())
            verdict = self._look()
            graph, timeout = verdict.evidence.graph, verdict.evidence.cell.timeout or math.inf
            self._release(verdict)
            for finding in verdict.findings:
                self._refuse(finding, graph)
            moving = self._unfinished() - self._agents.silent
            if not graph.releasable:
                in_calls = (wait for wait in graph.live if not (wait.background or wait in _may_go_alone(graph)))
                moving -= {wait.rank for wait in in_calls if wait.seconds > _SETTLED_SECONDS}
            if any(now.compiling for rank, now in graph.activities.items() if rank in moving):
                deadline = min(time.monotonic(), began + min(COMPILE_GRACE_SECONDS, timeout)) + GRACE_SECONDS
            if verdict.findings and _could_change_the_majority(verdict.findings[0], moving):
                deadline = max(deadline, began + min(UNDECIDED_GRACE_SECONDS, timeout))
            if not moving or time.monotonic() > deadline:
                return
            self._screen.update(self._notice_text(verdict) if time.monotonic() > began + _SETTLED_SECONDS else "")
            self._nap()

    def _refuse(self, finding: Finding, graph: WaitGraph) -> None:
        """Only calls that can never succeed, so that no peer can have been told to go."""
        for wait in graph.live:
            call = wait.call
            if finding.marks.get(call.rank) != call.start or call.state == State.REFUSED:
                continue
            if finding.waited is not None or (_is_failure(finding) and not wait.missing):
                continue
            if not (call.flags & Flag.LAUNCH or call.kind in (Kind.BARRIER, Kind.KEY)):
                self._agents.order([call.rank], HaltMpi(Halt.CANCEL), seconds=0)
            elif call.state == State.HELD:
                vote = call.serial if call.flags & Flag.LAUNCH else call.seq
                self._ranks.arbiter.refuse(call.rank, call.group_id, vote)

    def _can_still_end(self) -> bool:
        """Whether some unfinished rank is not stuck inside a real collective."""
        graph, free = self._graph_now(), self._unfinished() - self._agents.silent
        for wait in graph.live:
            state, returned = wait.call.state, graph.cell.ranks[wait.rank].returned
            inside = state == State.ENTERED or (state == State.PENDING and not returned)
            can_give_up = wait.background or wait.call.kind in (Kind.KEY, Kind.SEND, Kind.RECEIVE, Kind.COMPILE)
            if inside and not can_give_up and wait.seconds > _SETTLED_SECONDS:
                free.discard(wait.rank)
        return bool(free)

    def _stop(self, reason: str) -> None:
        findings = self._look().findings
        if reason != "finding" or any(finding.waited is not None for finding in findings):
            native = reason == "timeout" and any(finding.cause is Cause.RUNTIME for finding in findings)
            self._agents.order(self._unfinished(), TakeStacks(native), seconds=12 if native else 3)
        if self._debuggers.are_active:  # it is no fault of a rank's that it was paused
            self._agents.order(self._futures, RestartWaits())
        self.cut(reason)
        self._halt()
        # A rank that was just told to go must enter: an interrupt now would leave its peers alone in there.
        self._until(lambda: not _about_to_enter(self._graph_now(), self._unfinished()), 1.0)
        self._agents.order(self._unfinished(), ClosePrompt(stops_cell=True), seconds=0)
        self._agents.order(self._unfinished() - self._debuggers.paused, Interrupt())
        self._until(lambda: not self._can_still_end(), 2.0)
        if self._ranks.options.for_script:
            self._let_exits_finish()

    def _let_exits_finish(self) -> None:
        """A script's threads and exit hooks may be saving its work, so they get the timeout unless they are stuck."""
        graph = self._graph_now()
        while not self.interrupted and (working := [rank for rank in self._unfinished() if _is_leaving(graph, rank)]):
            self._screen.update(f"Waiting for the threads and exit hooks of {label(working)}. Interrupt ends them.")
            self._agents.order(working, TakeStacks())
            self._until(lambda: self.interrupted or not self._unfinished(), 1.0)
            graph = self._graph_now()
        self._screen.update("")
        if late := {rank for rank, seen in graph.cell.ranks.items() if seen.returned} & self._unfinished():
            self._agents.order(late, Insist(), seconds=0)
            self._until(lambda: not self._can_still_end(), 2.0)

    def _until(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while True:
            self._agents.order(self._futures, Sync())
            if condition() or time.monotonic() > deadline:
                return
            self._nap()


def _is_leaving(graph: WaitGraph, rank: int) -> bool:
    """Whether a rank's threads or exit hooks are at work, and have time left."""
    seen = graph.cell.ranks[rank]
    if not (seen.returned and is_exiting(seen)) or seen.condition or waits_on_locks(seen):
        return False
    calls = (wait for wait in graph.by_rank.get(rank, []) if wait.call.state != State.REFUSED)
    if any(wait.missing and wait.seconds > SHORT_WAIT_SECONDS for wait in calls):
        return False
    return seen.seconds_since(seen.returned.time) < (graph.cell.timeout or math.inf)


def _may_go_alone(graph: WaitGraph) -> list[Wait]:
    """Without the guard, a rank that went on from its compilation would hang in its launch instead."""
    return graph.lone_compilations if graph.cell.guard else []


def _is_failure(finding: Finding) -> bool:
    """Whether a rank raised or died, as opposed to ranks that differ or wait."""
    return finding.cause in (Cause.ERROR, Cause.CRASH) and finding.position is None


def _could_change_the_majority(finding: Finding, moving: set[int]) -> bool:
    """Whether the ranks that are still on their way could change who the culprits are."""
    largest, second, *_ = sorted([0, 0, *(len(set(side.ranks) - moving) for side in finding.sides)], reverse=True)
    return bool(finding.position) and len(moving - finding.marks.keys()) >= max(1, largest - second)


def _is_voting(graph: WaitGraph) -> bool:
    """Whether all members have voted on some MPI collective, and one has yet to see the result."""
    held = {(w.call.group_id, w.call.seq) for w in graph.live if w.call.state == State.HELD and not w.missing}
    votes = (graph.alignments[group].calls_at(position) for group, position in held if group in graph.alignments)
    return any(all(call.state != State.REFUSED for call in calls.values()) for calls in votes)


def _about_to_enter(graph: WaitGraph, ranks: set[int]) -> bool:
    for wait in graph.live:
        just_entered = wait.call.state == State.ENTERED and wait.seconds < _SETTLED_SECONDS
        if wait.rank in ranks and (wait.call.state == State.HELD or just_entered):
            return True
    return False
