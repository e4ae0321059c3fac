"""When a recorded rank has been quiet for long, diagnose the whole job, and put the verdict into its log."""

from __future__ import annotations

import contextlib
import shlex
import time
from typing import TYPE_CHECKING

from allranks.agent.to_storage.placement import RankPlace
from allranks.agent.to_storage.stderr import tell_user
from allranks.agent.to_storage.trace_copy import TraceCopy
from allranks.errors import AllranksError
from allranks.trace.records import digest

if TYPE_CHECKING:
    from allranks.diagnosis.findings import Verdict
    from allranks.trace.cell import Cell

_ATTEMPTS = 3


class Judge:
    """A job's agents take turns to read the whole trace. One file per verdict keeps it from being printed twice."""

    def __init__(self, copy: TraceCopy, timeout: float, abort: bool) -> None:
        self._copy, self._timeout, self._abort = copy, timeout, abort
        self._period = max(timeout / 2, 2.0)
        self._due = 0.0
        self._failed_reads = 0
        self.has_verdict = False
        self.ends_job = False

    def look_for_hang(self, place: RankPlace, *, is_waiting: bool) -> None:
        """`is_waiting` says whether our own rank is inside a call that waits for others."""
        if not self._is_due():
            return
        if self._copy.error:
            self._without_trace(place, f"The trace cannot be written: {self._copy.error}.", is_waiting)
        elif self._failed_reads >= _ATTEMPTS or self._take_turn(place, is_waiting):
            try:
                cell, verdict = _diagnose(place)
            except (AllranksError, MemoryError) as error:
                self._failed_reads += 1
                if self._failed_reads >= _ATTEMPTS:
                    self._without_trace(place, str(error) or "The trace does not fit into memory.", is_waiting)
                return
            self._failed_reads = 0
            self._weigh(place, cell, verdict, is_waiting)

    def _weigh(self, place: RankPlace, cell: Cell, verdict: Verdict, is_waiting: bool) -> None:
        # A rank whose trace is behind looks stuck, so then the whole job must have come to a halt.
        if cell.untraced and not self._has_job_halted(place):
            return
        if not is_waiting and any(seen.restarted for seen in cell.ranks.values()):
            return  # the job has got over that failure
        if verdict.findings:
            self._announce_verdict(place, cell, verdict)
        elif verdict.doubts and (is_waiting or _has_failed(cell)):
            from allranks.views.text import verdict_text

            # Ranks that are not recorded may be at work, however long the others wait.
            if cell.damaged or _has_failed(cell):
                self._announce(place, "undecided", verdict_text(cell, verdict))
            else:
                self._tell(place, "undecided", verdict_text(cell, verdict))

    def look_for_lone_worlds(self, place: RankPlace) -> None:
        """Processes that each form a world of their own never wait, so no timeout would find them."""
        if self._is_due() and self._take_turn(place, is_waiting=False):
            with contextlib.suppress(AllranksError):
                cell, verdict = _diagnose(place)
                if verdict.cause == "mismatch":
                    self._announce_verdict(place, cell, verdict)

    def _is_due(self) -> bool:
        if self.has_verdict or time.monotonic() < self._due:
            return False
        self._due = time.monotonic() + self._period
        return True

    def _take_turn(self, place: RankPlace, is_waiting: bool) -> bool:
        """Only a waiting rank reports an unreadable trace. Agents tick in step, so another could win every turn."""
        return place.board.take_turn(int(time.time() / self._period), ".waiting" if is_waiting else "")

    def _has_job_halted(self, place: RankPlace) -> bool:
        return place.board.seconds_without_progress() >= self._timeout

    def _without_trace(self, place: RankPlace, reason: str, is_waiting: bool) -> None:
        if is_waiting and self._has_job_halted(place):
            text = "a rank has waited past the timeout and no rank communicates, but there is no verdict."
            self._announce(place, "none", f"{text} {reason}")

    def _announce_verdict(self, place: RankPlace, cell: Cell, verdict: Verdict) -> None:
        from allranks.views.text import verdict_text

        first = verdict.findings[0]
        name = f"{digest(first.culprits, sorted(first.marks.items())):016x}"
        hint = f"\n\nFor the timeline: allranks report {shlex.quote(str(place.folder))} --html report.html"
        if _runs_on(cell, verdict):
            self._tell(place, name, verdict_text(cell, verdict), hint)
        else:
            self._announce(place, name, verdict_text(cell, verdict), hint)

    def _tell(self, place: RankPlace, name: str, text: str, hint: str = "") -> None:
        if place.board.claim(f"verdict-{name}.txt", text + "\n"):
            tell_user(text + hint)

    def _announce(self, place: RankPlace, name: str, text: str, hint: str = "") -> None:
        self.has_verdict = True
        self._tell(place, name, text, hint)
        if self._abort:
            place.board.order_abort()
            self.ends_job = True


def _runs_on(cell: Cell, verdict: Verdict) -> bool:
    """Wrong numbers are worth a word, but `--abort` is for a job that cannot go on."""
    is_silent = verdict.cause == "values" or verdict.findings[0].position is not None
    return is_silent and not (_has_failed(cell) or verdict.waiting)


def _has_failed(cell: Cell) -> bool:
    return any(seen.error or seen.death for seen in cell.ranks.values())


def _diagnose(place: RankPlace) -> tuple[Cell, Verdict]:
    from allranks.diagnosis.verdict import diagnose  # loads NumPy, which a healthy job never pays for
    from allranks.trace.reading.load import load_run

    cell = load_run(place.folder).cell(1)
    return cell, diagnose(cell)
