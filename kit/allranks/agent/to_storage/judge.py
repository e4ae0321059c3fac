"""Diagnose a whole recorded job, and put the verdict into its log.

The diagnosis is imported only when it is needed: a healthy job never pays for loading it.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from allranks.agent.to_storage.abort import AbortOn
from allranks.agent.to_storage.inquiries import Inquiries
from allranks.agent.to_storage.meeting.folder import FolderMeeting
from allranks.agent.to_storage.meeting.place import MeetingPlace
from allranks.agent.to_storage.trace_copy import TraceCopy
from allranks.diagnosis.timing.timeouts import Policy
from allranks.errors import AllranksError
from allranks.protocol.posts import DivergentCall, Inquiry
from allranks.trace.cause import FAILURES, Cause
from allranks.trace.records import Flag, State, digest

if TYPE_CHECKING:
    from allranks.diagnosis.findings import Finding, Verdict
    from allranks.trace.cell import Cell

_ATTEMPTS = 3
_TOLD_EARLY = ".told-early"


class Judge:
    """A job's agents take turns to read the whole trace. One file per verdict keeps it from being printed twice."""

    def __init__(self, copy: TraceCopy, inquiries: Inquiries, *, abort: bool, abort_on: AbortOn | None = None) -> None:
        self._copy, self._inquiries, self._abort = copy, inquiries, abort
        self._abort_on = abort_on or AbortOn(())
        self._failed_reads = 0
        self.has_verdict = False
        self.ends_job = False

    def look_for_hang(self, meeting: MeetingPlace, policy: Policy, *, is_waiting: bool) -> None:
        """Judge a job in which our own rank is quiet. `is_waiting` says whether that is inside a call."""
        if self._copy.error and isinstance(meeting, FolderMeeting):
            self._without_trace(meeting, policy, f"The trace cannot be written: {self._copy.error}.", is_waiting)
            return
        if self._failed_reads < _ATTEMPTS and not _take_turn(meeting, policy, is_waiting):
            return
        try:
            cell, verdict = self.diagnose(meeting)
        except (AllranksError, MemoryError) as error:
            self._failed_reads += 1
            if self._failed_reads >= _ATTEMPTS:
                self._without_trace(meeting, policy, str(error) or "The trace does not fit into memory.", is_waiting)
            return
        self._failed_reads = 0
        # A rank whose trace is behind looks stuck, so then the whole job must have come to a halt.
        is_whole = not cell.untraced and cell.has_common_start
        if is_whole or meeting.has_job_halted(cell, policy.timeout):
            self._weigh(meeting, cell, verdict, is_waiting)

    def look_for_lone_worlds(self, meeting: MeetingPlace, policy: Policy) -> None:
        """Report processes that each form a world of their own. They never wait, so no timeout would find them."""
        if not _take_turn(meeting, policy, is_waiting=False):
            return
        with contextlib.suppress(AllranksError):
            cell, verdict = _diagnose_once(meeting)
            if verdict.cause == Cause.MISMATCH:
                self._conclude(meeting, cell, verdict)

    def diagnose(self, meeting: MeetingPlace) -> tuple[Cell, Verdict]:
        """Diagnose the job. If the verdict has questions for the ranks or NCCL, do so again once they have answered."""
        read_at = time.monotonic()
        cell, verdict = _diagnose_once(meeting)
        if verdict.questions:
            answered_at = self._inquiries.ask(meeting, _inquiry(cell, verdict))
            if read_at < answered_at:
                return _diagnose_once(meeting)
        if verdict.cause == Cause.RUNTIME and self._inquiries.ask_nccl(meeting):
            return _diagnose_once(meeting)
        return cell, verdict

    def announce(self, meeting: MeetingPlace, cell: Cell, verdict: Verdict) -> None:
        """Print a verdict that has a finding, unless some agent has."""
        from allranks.views.text import verdict_text

        meeting.tell(_name_of(verdict.findings[0]), verdict_text(cell, verdict), f"\n\n{meeting.hint}")

    def announce_early(self, meeting: MeetingPlace, cell: Cell, verdict: Verdict) -> None:
        """Print the verdict on a job that runs on. If it hangs later the verdict is the same, and only that is said."""
        self.announce(meeting, cell, verdict)
        if verdict.cause not in FAILURES:  # after which a hang is no news
            meeting.board.claim(_TOLD_EARLY)

    def _weigh(self, meeting: MeetingPlace, cell: Cell, verdict: Verdict, is_waiting: bool) -> None:
        from allranks.views.text import verdict_text

        was_restarted = any(seen.restarted for seen in cell.ranks.values())
        if was_restarted and not is_waiting:
            return  # the job has got over that failure
        if meeting.is_one_of_several and not _is_about_ranks_at_hand(cell, verdict):
            return  # the ranks' last states in the log will tell
        if verdict.findings:
            self._conclude(meeting, cell, verdict)
            return
        has_failed = _has_failed(cell)
        if verdict.doubts and (is_waiting or has_failed):
            meeting.tell("undecided", verdict_text(cell, verdict))
            # Ranks that are not recorded may be at work, however long the others wait.
            hangs_unexplained = not cell.untraced and not cell.has_common_start
            if cell.damaged or has_failed or hangs_unexplained:
                self._give_up(meeting)

    def _without_trace(self, meeting: MeetingPlace, policy: Policy, reason: str, is_waiting: bool) -> None:
        if is_waiting and meeting.has_job_halted(None, policy.timeout):
            text = "a rank has waited past the timeout and no rank communicates, but there is no verdict."
            meeting.tell("none", f"{text} {reason}")
            self._give_up(meeting)

    def _conclude(self, meeting: MeetingPlace, cell: Cell, verdict: Verdict) -> None:
        self.announce(meeting, cell, verdict)
        causes = [finding.cause for finding in verdict.findings]
        if _runs_on(cell, verdict):
            self._abort_on.order_if_covered(meeting, causes)
            return
        if verdict.waiting and verdict.findings[0].waited is None and meeting.board.read(_TOLD_EARLY) is not None:
            meeting.tell("hang", _late_hang(verdict))
        self._give_up(meeting, causes)

    def _give_up(self, meeting: MeetingPlace, causes: Sequence[str] = ()) -> None:
        """Stop judging a job that cannot go on, and end it under `--abort`, or under `--abort-on` one of `causes`."""
        self.has_verdict = True
        ends_job = self._abort or self._abort_on.covers(causes)
        meeting.conclude(ends_job=ends_job)
        if ends_job:
            self.ends_job = True


def _late_hang(verdict: Verdict) -> str:
    from allranks.views.text import printable, waiting_line

    wait = printable(waiting_line(verdict.waiting[0]))
    return f"the job now hangs, after the finding above: {wait}."


def _name_of(finding: Finding) -> str:
    """What tells a verdict from others. A job that runs on loses the records of its finding, but keeps the cause."""
    if finding.waited is None and finding.cause != Cause.CRASH:
        return finding.cause
    return f"{digest(finding.culprits, sorted(finding.marks.items())):016x}"


def _diagnose_once(meeting: MeetingPlace) -> tuple[Cell, Verdict]:
    from allranks.diagnosis.verdict import diagnose

    cell = meeting.read_job()
    return cell, diagnose(cell)


def _is_about_ranks_at_hand(cell: Cell, verdict: Verdict) -> bool:
    """Whether there is a finding, and it blames no rank of which there is no trace."""
    return bool(verdict.findings) and cell.ranks.keys() >= set(verdict.findings[0].culprits)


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


def _take_turn(meeting: MeetingPlace, policy: Policy, is_waiting: bool) -> bool:
    """Return whether this agent is the one to judge now.

    Waiting ranks have turns of their own, since only they report an unreadable trace. Agents tick in step, so another
    could otherwise win every turn.
    """
    turn = int(time.time() / policy.least_pause)
    return meeting.board.take_turn(turn, ".waiting" if is_waiting else "")


def _runs_on(cell: Cell, verdict: Verdict) -> bool:
    """Whether the job goes on in spite of its finding. Wrong numbers are worth a word, but no `--abort`."""
    if _has_failed(cell) or verdict.waiting:
        return False
    first = verdict.findings[0]
    is_misfit_of_calls = first.cause == Cause.MISMATCH and bool(first.marks)  # and not one of the start-up
    return first.cause == Cause.VALUES or is_misfit_of_calls or first.position is not None


def _has_failed(cell: Cell) -> bool:
    return any(seen.error or seen.death for seen in cell.ranks.values())
