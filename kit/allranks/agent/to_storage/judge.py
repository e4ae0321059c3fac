"""Diagnose a whole recorded job, and put the verdict into its log.

The diagnosis is imported only when it is needed: it loads NumPy, which a healthy job never pays for.
"""

from __future__ import annotations

import contextlib
import shlex
import time
from typing import TYPE_CHECKING

from allranks.agent.to_storage.inquiries import Inquiries
from allranks.agent.to_storage.placement import RankPlace
from allranks.agent.to_storage.stderr import tell_user
from allranks.agent.to_storage.trace_copy import TraceCopy
from allranks.diagnosis.timing.timeouts import Policy
from allranks.errors import AllranksError
from allranks.protocol.inquiry import DivergentCall, Inquiry
from allranks.protocol.rank import RECORDED_CELL
from allranks.trace.records import Flag, State, digest

if TYPE_CHECKING:
    from allranks.diagnosis.findings import Verdict
    from allranks.trace.cell import Cell

_ATTEMPTS = 3


class Judge:
    """A job's agents take turns to read the whole trace. One file per verdict keeps it from being printed twice."""

    def __init__(self, copy: TraceCopy, inquiries: Inquiries, *, abort: bool) -> None:
        self._copy, self._inquiries, self._abort = copy, inquiries, abort
        self._failed_reads = 0
        self.has_verdict = False
        self.ends_job = False

    def look_for_hang(self, place: RankPlace, policy: Policy, *, is_waiting: bool) -> None:
        """Judge a job in which our own rank is quiet. `is_waiting` says whether that is inside a call."""
        if self._copy.error:
            self._without_trace(place, policy, f"The trace cannot be written: {self._copy.error}.", is_waiting)
            return
        if self._failed_reads < _ATTEMPTS and not _take_turn(place, policy, is_waiting):
            return
        try:
            cell, verdict = self._diagnose_with_reasons(place)
        except (AllranksError, MemoryError) as error:
            self._failed_reads += 1
            if self._failed_reads >= _ATTEMPTS:
                self._without_trace(place, policy, str(error) or "The trace does not fit into memory.", is_waiting)
            return
        self._failed_reads = 0
        # A rank whose trace is behind looks stuck, so then the whole job must have come to a halt.
        if not cell.untraced or _has_job_halted(place, policy):
            self._weigh(place, cell, verdict, is_waiting)

    def look_for_lone_worlds(self, place: RankPlace, policy: Policy) -> None:
        """Report processes that each form a world of their own. They never wait, so no timeout would find them."""
        if not _take_turn(place, policy, is_waiting=False):
            return
        with contextlib.suppress(AllranksError):
            cell, verdict = diagnose_job(place)
            if verdict.cause == "mismatch":
                self._announce_verdict(place, cell, verdict)

    def _diagnose_with_reasons(self, place: RankPlace) -> tuple[Cell, Verdict]:
        """Diagnose the job. If the verdict has questions for the ranks, do so again once they have answered."""
        read_at = time.monotonic()
        cell, verdict = diagnose_job(place)
        if verdict.questions:
            answered_at = self._inquiries.ask(place, _inquiry(cell, verdict))
            if read_at < answered_at:
                return diagnose_job(place)
        return cell, verdict

    def _weigh(self, place: RankPlace, cell: Cell, verdict: Verdict, is_waiting: bool) -> None:
        from allranks.views.text import verdict_text

        was_restarted = any(seen.restarted for seen in cell.ranks.values())
        if was_restarted and not is_waiting:
            return  # the job has got over that failure
        if verdict.findings:
            self._announce_verdict(place, cell, verdict)
            return
        has_failed = _has_failed(cell)
        if verdict.doubts and (is_waiting or has_failed):
            _tell(place, "undecided", verdict_text(cell, verdict))
            # Ranks that are not recorded may be at work, however long the others wait.
            if cell.damaged or has_failed:
                self._give_up(place)

    def _without_trace(self, place: RankPlace, policy: Policy, reason: str, is_waiting: bool) -> None:
        if is_waiting and _has_job_halted(place, policy):
            text = "a rank has waited past the timeout and no rank communicates, but there is no verdict."
            _tell(place, "none", f"{text} {reason}")
            self._give_up(place)

    def _announce_verdict(self, place: RankPlace, cell: Cell, verdict: Verdict) -> None:
        from allranks.views.text import verdict_text

        first = verdict.findings[0]
        name = f"{digest(first.culprits, sorted(first.marks.items())):016x}"
        hint = f"\n\nFor the timeline: allranks report {shlex.quote(str(place.folder))} --html report.html"
        _tell(place, name, verdict_text(cell, verdict), hint)
        if not _runs_on(cell, verdict):
            self._give_up(place)

    def _give_up(self, place: RankPlace) -> None:
        """Stop judging a job that cannot go on, and end it under `--abort`."""
        self.has_verdict = True
        if self._abort:
            place.board.order_abort()
            self.ends_job = True


def diagnose_job(place: RankPlace) -> tuple[Cell, Verdict]:
    """Read the traces of all ranks, and diagnose them."""
    from allranks.diagnosis.verdict import diagnose
    from allranks.trace.reading.load import load_run

    cell = load_run(place.folder).cell(RECORDED_CELL)
    return cell, diagnose(cell)


def _inquiry(cell: Cell, verdict: Verdict) -> Inquiry:
    calls = []
    for finding in verdict.findings:
        for rank, start in finding.marks.items():
            if call := _divergent_call(cell, rank, start):
                calls.append(call)
    return Inquiry(verdict.questions, tuple(calls))


def _divergent_call(cell: Cell, rank: int, start: int) -> DivergentCall | None:
    """Describe a call for the rank's history, which knows only those that the main thread has made from Python."""
    seen = cell.ranks[rank]
    own = seen.events[seen.events["flags"] & (Flag.BACKGROUND | Flag.IN_PROGRAM) == 0]
    matching = own[own["start"] == start]
    if not len(matching):
        return None
    call = cell.call(rank, matching[0])
    if call.frame is None:
        return None
    has_later_calls = bool((own["start"] > start).any())
    is_past = has_later_calls or call.state == State.DONE or seen.returned is not None
    return DivergentCall(rank, start, call.frame.line, is_past)


def _take_turn(place: RankPlace, policy: Policy, is_waiting: bool) -> bool:
    """Return whether this agent is the one to judge now.

    Waiting ranks have turns of their own, since only they report an unreadable trace. Agents tick in step, so another
    could otherwise win every turn.
    """
    turn = int(time.time() / policy.least_pause)
    return place.board.take_turn(turn, ".waiting" if is_waiting else "")


def _tell(place: RankPlace, name: str, text: str, hint: str = "") -> None:
    """Print a verdict, unless another agent has printed the one of this name."""
    if place.board.claim(f"verdict-{name}.txt", text + "\n"):
        tell_user(text + hint)


def _has_job_halted(place: RankPlace, policy: Policy) -> bool:
    return place.board.seconds_without_progress() >= policy.timeout


def _runs_on(cell: Cell, verdict: Verdict) -> bool:
    """Whether the job goes on in spite of its finding. Wrong numbers are worth a word, but no `--abort`."""
    if _has_failed(cell) or verdict.waiting:
        return False
    return verdict.cause == "values" or verdict.findings[0].position is not None


def _has_failed(cell: Cell) -> bool:
    return any(seen.error or seen.death for seen in cell.ranks.values())
