"""Decide when a rank's trace is written to a bucket, where each write costs a request.

That is once a minute, and soon after whatever a verdict may rest on. All ranks count their minutes from when they
joined the job, so their snapshots show the same moment without a common clock.
"""

from __future__ import annotations

import math

from allranks.agent.entries import has_entry
from allranks.trace import records
from allranks.trace.changes import Change
from allranks.trace.entries.cells import Cut, End, Return
from allranks.trace.entries.process import Death, Exit, ProcessState, Stack, Stop
from allranks.trace.entries.startup import Join
from allranks.trace.entries.values import Values
from allranks.trace.entries.variables import Variables
from allranks.trace.snapshots import Schedule

PERIOD = 60.0
LEAST_PAUSE = 1.0
_FIRST_RETRY_SECONDS = 2.0
_EVENTS = (Join, Return, Exit, End, Death, Stop, Cut, ProcessState, Variables, Values)


class Timetable:
    """All times are seconds on the trace's clock. One thread may note what happens while another writes."""

    def __init__(self, origin: float) -> None:
        self.origin = origin
        self.is_urgent = False
        self._still_since: float | None = None
        self._began_at = -math.inf  # the last write
        self._pause = LEAST_PAUSE

    def note(self, changes: list[Change], now: float, *, is_stopped: bool) -> None:
        """Take in the latest changes of the rank's files."""
        if has_entry(changes, *_EVENTS):
            self.is_urgent = True
        has_moved = any(change.file in records.RINGS for change in changes)
        has_stack = has_entry(changes, Stack)  # one is taken when the rank is quiet, after ever longer pauses
        if has_moved and not is_stopped:
            if self._still_since is not None:  # the last snapshot says that it stands still
                self._still_since, self.is_urgent = None, True
        elif has_stack or is_stopped:
            if self._still_since is None:
                self._still_since = now
            if has_stack and now - self._still_since < PERIOD:
                self.is_urgent = True

    def may_write(self, now: float) -> bool:
        return not self._began_at <= now < self._began_at + self._pause

    def is_due(self, now: float) -> bool:
        return self.is_urgent or self._minute(now) != self._minute(self._began_at)

    def begin(self, now: float) -> Schedule:
        """Note that a write begins. Returns what its snapshot says about the next."""
        self.is_urgent, self._began_at = False, now
        return Schedule(PERIOD - (now - self.origin) % PERIOD, is_still=self._still_since is not None)

    def succeed(self) -> None:
        self._pause = LEAST_PAUSE

    def fail(self, now: float) -> None:
        """Try again after a pause, which grows to a minute."""
        self.is_urgent, self._began_at = True, now
        self._pause = min(PERIOD, max(_FIRST_RETRY_SECONDS, 1.5 * self._pause))

    def _minute(self, moment: float) -> float:
        return (moment - self.origin) // PERIOD
