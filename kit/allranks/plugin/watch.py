"""Show a test's output, and end a phase in which no rank waits for another, yet none gets anywhere."""

from __future__ import annotations

import time

from allranks.cluster.output.screens import Terminal
from allranks.cluster.session import Session
from allranks.diagnosis.activity import seconds_without_progress

_MARGIN_SECONDS = 1.0  # the supervisor's own timeout goes first, since it has more to say


class Watch(Terminal):
    """A notebook has a user who can interrupt ranks that all sleep or spin. CI has only this."""

    def __init__(self, session: Session, timeout: float | None) -> None:
        super().__init__()
        self._session, self._timeout = session, timeout
        self._quiet_since = time.monotonic()
        self.expired = False

    def update(self, notice: str) -> None:
        super().update("")  # the notice speaks of Interrupt, and nobody reads it before the verdict
        if self._timeout is None or time.monotonic() - self._quiet_since < self._timeout + _MARGIN_SECONDS:
            return
        session = self._session
        cell, verdict = session.look(session.number)
        quiet = min(map(seconds_without_progress, cell.ranks.values()), default=self._timeout)
        if verdict.suspicion:  # a wait has begun, which will become a finding unless it ends
            quiet = min(quiet, verdict.suspicion.waited or 0)
        if quiet < self._timeout + _MARGIN_SECONDS:
            self._quiet_since = time.monotonic() - quiet
        elif session.supervisor:
            self.expired = session.supervisor.interrupted = True

    def ask(self, prompt: str) -> str:
        try:
            return super().ask(prompt)
        finally:
            self._quiet_since = time.monotonic()
