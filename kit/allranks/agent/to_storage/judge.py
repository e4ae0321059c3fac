"""When a recorded rank has been quiet for long, diagnose the whole job, and put the verdict into its log."""

from __future__ import annotations

import contextlib
import shlex
import time
from typing import TYPE_CHECKING

from allranks.agent.to_storage.placement import ABORT, Place
from allranks.agent.to_storage.stderr import tell_user
from allranks.agent.to_storage.store import Store
from allranks.errors import AllranksError
from allranks.trace import folder
from allranks.trace.records import digest

if TYPE_CHECKING:
    from allranks.diagnosis.findings import Verdict
    from allranks.trace.cell import Cell

_ATTEMPTS = 3


class Judge:
    """A job's agents take turns to read the whole trace. One file per verdict keeps it from being printed twice."""

    def __init__(self, store: Store, timeout: float, abort: bool) -> None:
        self._store, self._timeout, self._abort = store, timeout, abort
        self._period = max(timeout / 2, 2.0)
        self._due = 0.0
        self._failed_reads = 0
        self.has_verdict = False
        self.ends_job = False

    def look_for_hang(self, place: Place, *, is_waiting: bool) -> None:
        """`is_waiting` says whether our own rank is inside a call that waits for others."""
        if not self._is_due():
            return
        if self._store.error:
            self._without_trace(f"The trace cannot be written: {self._store.error}.", is_waiting)
        elif self._failed_reads >= _ATTEMPTS or self._take_turn(place, is_waiting):
            try:
                cell, verdict = _diagnose(place)
            except (AllranksError, MemoryError) as error:
                self._failed_reads += 1
                if self._failed_reads >= _ATTEMPTS:
                    self._without_trace(str(error) or "The trace does not fit into memory.", is_waiting)
                return
            self._failed_reads = 0
            self._weigh(place, cell, verdict, is_waiting)

    def _weigh(self, place: Place, cell: Cell, verdict: Verdict, is_waiting: bool) -> None:
        # A rank whose trace is behind looks stuck, so then the whole job must have come to a halt.
        if cell.untraced and not self._has_job_halted():
            return
        if not is_waiting and any(seen.restarted for seen in cell.ranks.values()):
            return  # the job has got over that failure
        if verdict.findings:
            self._announce_verdict(place, cell, verdict)
        elif verdict.doubts and (is_waiting or _has_failed(cell)):
            from allranks.views.text import verdict_text

            # Ranks that are not recorded may be at work, however long the others wait.
            if cell.damaged or _has_failed(cell):
                self._announce("undecided", verdict_text(cell, verdict))
            else:
                self._tell("undecided", verdict_text(cell, verdict))

    def look_for_lone_worlds(self, place: Place) -> None:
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

    def _take_turn(self, place: Place, is_waiting: bool) -> bool:
        """Only a waiting rank reports an unreadable trace. Agents tick in step, so another could win every turn."""
        turn, suffix = int(time.time() / self._period), ".waiting" if is_waiting else ""
        if not self._store.claim(f".turn-{turn}{suffix}"):
            return False
        with contextlib.suppress(OSError):
            for old in place.folder.glob(".turn-*"):
                if int(old.stem.removeprefix(".turn-")) < turn - 2:
                    old.unlink(missing_ok=True)
        return True

    def _has_job_halted(self) -> bool:
        return self._store.seconds_without_progress() >= self._timeout

    def _without_trace(self, reason: str, is_waiting: bool) -> None:
        if is_waiting and self._has_job_halted():
            text = "a rank has waited past the timeout and no rank communicates, but there is no verdict."
            self._announce("none", f"{text} {reason}")

    def _announce_verdict(self, place: Place, cell: Cell, verdict: Verdict) -> None:
        from allranks.views.text import verdict_text

        first = verdict.findings[0]
        name = f"{digest(first.culprits, sorted(first.marks.items())):016x}"
        hint = f"\n\nFor the timeline: allranks report {shlex.quote(str(place.folder))} --html report.html"
        if _runs_on(cell, verdict):
            self._tell(name, verdict_text(cell, verdict), hint)
        else:
            self._announce(name, verdict_text(cell, verdict), hint)

    def _tell(self, name: str, text: str, hint: str = "") -> None:
        if self._store.claim(f"verdict-{name}.txt", text + "\n"):
            tell_user(text + hint)

    def _announce(self, name: str, text: str, hint: str = "") -> None:
        self.has_verdict = True
        self._tell(name, text, hint)
        if self._abort:
            self._store.claim(ABORT)
            self.ends_job = True


def _runs_on(cell: Cell, verdict: Verdict) -> bool:
    """Wrong numbers are worth a word, but `--abort` is for a job that cannot go on."""
    is_silent = verdict.cause == "values" or verdict.findings[0].position is not None
    return is_silent and not (_has_failed(cell) or verdict.waiting)


def _has_failed(cell: Cell) -> bool:
    return any(seen.error or seen.death for seen in cell.ranks.values())


def _diagnose(place: Place) -> tuple[Cell, Verdict]:
    from allranks.diagnosis.verdict import diagnose  # loads NumPy, which a healthy job never pays for

    cell = folder.load(place.folder).cell(1)
    return cell, diagnose(cell)
