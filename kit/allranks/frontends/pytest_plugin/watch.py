"""Show a test's output, and end a phase in which no rank waits for another, yet none gets anywhere."""

from __future__ import annotations

import time

from allranks.cluster.output.screens import Terminal
from allranks.cluster.session import Session
from allranks.diagnosis.state.activity import activity, seconds_without_progress
from allranks.diagnosis.state.lifecycle import is_idle
from allranks.protocol.agent import RestartWaits, TakeStacks

_MARGIN_SECONDS = 1.0  # the supervisor's own timeout goes first, since it has more to say
_CHECKS = 4  # for a compilation, within one timeout
_MOST_COMPILING_SECONDS = 900  # a loop that never ends may be in a traced function


class Watch(Terminal):
    """A notebook has a user who can interrupt ranks that all sleep or spin. CI has only this."""

    def __init__(self, session: Session, timeout: float | None) -> None:
        super().__init__()
        self._session, self._timeout = session, timeout
        self._quiet_since = self._checked = time.monotonic()
        self._compiling_seconds = 0.0
        self.expired = False

    def update(self, notice: str) -> None:
        super().update("")  # the notice speaks of Interrupt, and nobody reads it before the verdict
        if self._timeout is None:
            return
        if time.monotonic() - self._checked > self._timeout / _CHECKS:
            self._excuse_compilations()
        if time.monotonic() - self._quiet_since < self._timeout + _MARGIN_SECONDS:
            return
        session = self._session
        cell, verdict = session.look(session.number)
        quiet = min(map(seconds_without_progress, cell.ranks.values()), default=self._timeout)
        if verdict.suspicion:  # a wait has begun, which will become a finding unless it ends
            quiet = min(quiet, verdict.suspicion.waited or 0)
        if quiet < self._timeout + _MARGIN_SECONDS:
            self._quiet_since = time.monotonic() - quiet
        else:
            self.expired = session.interrupt()

    def _excuse_compilations(self) -> None:
        """Start all waits anew while a rank compiles. One that uses no CPU there may be waiting for its peers."""
        agents, number = self._session.ranks.agents, self._session.number
        cell = agents.cell(number)
        compiling = [rank for rank, seen in cell.ranks.items() if activity(cell, seen).compiling and not seen.death]
        if compiling and self._compiling_seconds < _MOST_COMPILING_SECONDS:
            agents.order(compiling, TakeStacks())  # with these comes a rank's use of the CPU
            ranks = agents.cell(number).ranks
            if any(ranks[rank].stack and not is_idle(ranks[rank]) for rank in compiling):
                agents.order(cell.ranks, RestartWaits())
                self._quiet_since = time.monotonic()
                self._compiling_seconds += self._quiet_since - self._checked
        self._checked = time.monotonic()

    def ask(self, prompt: str) -> str:
        try:
            return super().ask(prompt)
        finally:
            self._quiet_since = time.monotonic()
