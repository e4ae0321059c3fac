"""Watch a running cell, let its ranks settle after a finding, and have it stopped."""

from __future__ import annotations

import time
from collections.abc import Callable

from allranks.cluster.output.screens import Background, Screen
from allranks.cluster.supervisor import held_calls, stopping
from allranks.cluster.supervisor.debuggers import Debuggers
from allranks.cluster.supervisor.prompt import Prompt, Quit
from allranks.cluster.supervisor.running_cell import RunningCell
from allranks.diagnosis.findings import Verdict
from allranks.diagnosis.timing import grace
from allranks.diagnosis.timing.outlook import outlook_of
from allranks.diagnosis.timing.timeouts import Actions, Policy, Signs, StopReason, Timers, next_actions
from allranks.diagnosis.verdict import diagnose
from allranks.protocol.agent import ClosePrompt, RestartWaits, Sync, TakeStacks
from allranks.trace.entries.cells import Return
from allranks.trace.entries.nans import NanMessage
from allranks.views.text import notice_text


class Supervisor:
    """Sees one cell through. `flush` leaves the output so far on the screen, so that a prompt can follow it."""

    def __init__(self, cell: RunningCell, policy: Policy, screen: Screen, flush: Callable[[], None]) -> None:
        self._cell = cell
        self._agents = cell.agents
        self._policy = policy
        self._screen = screen
        self._debuggers = Debuggers(cell.ranks, cell.number, cell.futures)
        self._prompt = Prompt(self._debuggers, screen, flush)
        self._timers = Timers.start(time.monotonic())
        self._suspected_at = time.monotonic()
        self._verdict: Verdict | None = None  # the latest
        self._notice = ""

    def supervise(self) -> StopReason | None:
        """Returns why the cell was stopped, or None once it has ended by itself."""
        cell = self._cell
        reason = self._watch()
        if reason is None:
            cell.order_all(Sync())
            return None
        if reason is StopReason.FINDING and not self._debuggers.are_active:
            self._agents.order(cell.unfinished, ClosePrompt(stops_cell=False), seconds=0)
            self._let_settle()
        stopping.take_last_stacks(cell, reason, self._verdict)
        stopping.stop(cell, reason, self._debuggers)
        if cell.ranks.options.for_script:
            stopping.let_exits_finish(cell, self._screen)
        return reason

    # Watching

    def _watch(self) -> StopReason | None:
        while self._cell.unfinished:
            self._cell.nap(time.monotonic() - self._suspected_at)
            if self._debuggers.are_active:
                self._attend_the_prompt()
                if self._cell.has_lost_a_rank:
                    return StopReason.FINDING
            if self._cell.interrupted:
                return StopReason.INTERRUPT
            if reason := self._tick():
                return reason
        return None

    def _tick(self) -> StopReason | None:
        signs = self._signs()
        if signs.is_suspect:
            self._suspected_at = time.monotonic()
        actions, self._timers = next_actions(self._policy, self._timers, signs, time.monotonic())
        if actions.diagnose:
            verdict = self._diagnose()
            outlook = outlook_of(verdict, self._cell.unfinished)
            actions, self._timers = next_actions(self._policy, self._timers, signs, time.monotonic(), outlook)
            if actions.stop:
                return actions.stop
            self._carry_out(actions, verdict)
        if not actions.show_notice:
            self._notice = ""
        self._screen.update(self._notice)
        return None

    def _signs(self) -> Signs:
        has_returned = False
        has_failed = self._cell.has_lost_a_rank
        with self._agents.changed:
            for seen in self._agents.run.ranks.values():
                if ending := seen.of_cell(Return, self._cell.number):
                    has_returned = True
                    has_failed |= ending.error is not None
                if seen.of_cell(NanMessage, self._cell.number):
                    has_failed = True
        return Signs(is_suspect=self._agents.stalled, has_failed=has_failed, has_returned=has_returned)

    def _diagnose(self) -> Verdict:
        self._verdict = diagnose(self._agents.cell(self._cell.number))
        return self._verdict

    def _carry_out(self, actions: Actions, verdict: Verdict) -> None:
        held_calls.let_through(self._cell, verdict)
        if actions.measure:
            self._agents.order(actions.measure, TakeStacks())
        if actions.restart_waits:
            self._cell.order_all(RestartWaits())
        if actions.take_stacks:
            self._agents.order(self._cell.unfinished, TakeStacks(), seconds=0)
        if actions.show_notice:
            self._notice = self._notice_text(verdict)

    def _notice_text(self, verdict: Verdict) -> str:
        if isinstance(self._screen, Background):
            return notice_text(verdict, "`%ranks recover`")
        return notice_text(verdict, "Interrupt")

    def _attend_the_prompt(self) -> None:
        """Serve the prompt until no rank is paused. Nothing is diagnosed meanwhile, and all waits then start anew."""
        cell = self._cell
        try:
            self._prompt.run(must_end=lambda: cell.interrupted or cell.has_lost_a_rank)
        except Quit:
            cell.interrupted = cell.was_quit = True
        except KeyboardInterrupt:
            cell.interrupted = True
        except EOFError:
            self._screen.say("There is no standard input for a prompt, so the ranks go on past their breakpoints.\n")
            cell.order_all(ClosePrompt(stops_cell=False))
            self._debuggers.forget()
        cell.order_all(RestartWaits())
        self._timers = Timers.start(time.monotonic())
        self._verdict = None

    # Settling

    def _let_settle(self) -> None:
        """Refuse the ranks at the divergence at once, and give the others a moment to show their side."""
        cell = self._cell
        began = time.monotonic()
        limit = grace.GRACE_SECONDS
        while not cell.interrupted:
            cell.order_all(Sync())
            verdict = self._diagnose()
            held_calls.let_through(cell, verdict)
            # However long these have waited, they have yet to say which exception they were handling.
            freed = held_calls.refuse(cell, verdict) & cell.running
            moving = grace.moving_ranks(verdict.evidence.graph, cell.running) | freed
            elapsed = time.monotonic() - began
            limit = grace.settling_limit(verdict, moving, elapsed, limit)
            if not moving or elapsed > limit:
                return
            notice = ""
            if elapsed > grace.SETTLED_SECONDS and self._policy.shows_notices:
                notice = self._notice_text(verdict)
            self._screen.update(notice)
            cell.nap()
