"""Tell the job's log of processes that were started together, and run JAX each by itself.

They never wait for each other, so no timeout would find them. The agent of the launcher's first process looks.
"""

from __future__ import annotations

import contextlib
import threading
import time

from allranks.agent.to_storage.abort import AbortOn
from allranks.agent.to_storage.judge import Judge
from allranks.agent.to_storage.meeting.choice import Meetings
from allranks.agent.to_storage.milestones import Milestones
from allranks.errors import AllranksError
from allranks.trace.entries.startup import JAX_INIT
from allranks.verbose import tolerate

_PAUSES = (1, 1, 2, 4, 8, 16, 32, 64)  # in seconds, between the looks for a second process's trace
_LAST_SECONDS = 2.0  # for which a process that ends waits for that trace


class LoneStart:
    """Looks from a thread of its own. Independent tasks look much alike, so `--abort` does not end such a job."""

    def __init__(self, milestones: Milestones, meetings: Meetings, judge: Judge, abort_on: AbortOn) -> None:
        self._milestones, self._meetings, self._judge = milestones, meetings, judge
        self._abort_on = abort_on
        self._is_ending = threading.Event()
        self._thread: threading.Thread | None = None

    def update(self, *, last: bool) -> None:
        """Begin to look if there is reason to. With `last`, the process is about to end, and we finish first."""
        if self._thread is None and self._may_be_meant_to_join():
            self._thread = threading.Thread(target=self._watch, daemon=True)
            self._thread.start()
        if self._thread and last and not self._is_ending.is_set():
            self._is_ending.set()
            self._thread.join(2 * _LAST_SECONDS)

    def _may_be_meant_to_join(self) -> bool:
        """Whether a diagnosis could find anything. This cheap test spares the tasks of a sweep one."""
        alone = self._milestones.alone
        if alone is None or alone.launcher.rank != 0:
            return False
        if self._milestones.has_raised:  # perhaps in `initialize`, whose traceback does not say what came before it
            return True
        if alone.own_task:
            return False
        return bool(alone.looks_for_cluster or alone.about_processes) or JAX_INIT in self._milestones.joins

    def _watch(self) -> None:
        with tolerate("look for processes that never joined", OSError, Exception):
            for pause in _PAUSES:
                if self._is_ending.wait(pause):
                    break
                if self._look(is_last=False):
                    return
            deadline = time.monotonic() + _LAST_SECONDS
            while time.monotonic() < deadline:
                if self._look(is_last=False):
                    return
                time.sleep(_LAST_SECONDS / 8)
            self._look(is_last=True)

    def _look(self, *, is_last: bool) -> bool:
        """Say what there is to say. Returns whether that is settled, as it is once a second trace is at hand."""
        from allranks.diagnosis.causes.error import early_backends
        from allranks.diagnosis.causes.lone_processes import lone_processes, looks_like_one_job
        from allranks.diagnosis.verdict import diagnose
        from allranks.views.text import verdict_text

        meeting, cell = self._meetings.current(), None
        if meeting:
            with contextlib.suppress(AllranksError):  # nothing has been written yet
                cell = meeting.read_job()
        if meeting is None or cell is None:
            return False
        lone = lone_processes(cell)
        if not (early_backends(cell) or (lone and looks_like_one_job(cell, lone))):
            return bool(lone)
        if len(lone) == 1 and not is_last:
            return False

        verdict = diagnose(cell)
        if verdict.findings:
            self._judge.announce(meeting, cell, verdict)
            self._abort_on.order_if_covered(meeting, [verdict.cause])
        else:  # the others' traces are elsewhere, so it stays a note
            meeting.tell("alone", verdict_text(cell, verdict))
        return True
