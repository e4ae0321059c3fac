"""Judge a job that runs on, and put what is certain into its log."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from allranks.agent.to_storage.abort import AbortOn
from allranks.agent.to_storage.judge import Judge
from allranks.agent.to_storage.lookout.memory import Growing
from allranks.agent.to_storage.meeting.place import MeetingPlace
from allranks.agent.to_storage.milestones import Milestones
from allranks.agent.to_storage.notes import MUCH_MORE, as_notes
from allranks.agent.to_storage.stderr import tell_user
from allranks.agent.to_storage.trace_copy import TraceCopy
from allranks.english import joined
from allranks.protocol.rank import RECORDED_CELL
from allranks.trace import records
from allranks.trace.cause import Cause
from allranks.trace.changes import Tail

if TYPE_CHECKING:
    from allranks.diagnosis.findings import Finding, Verdict
    from allranks.trace.cell import Cell

_MARGIN_SECONDS = 0.3  # for the other ranks to read the same results, and their agents to notice
_OF_ONE_RANK = "This rests on one rank's trace. For all ranks, give the logs of all hosts to `allranks report`."


class Said(NamedTuple):
    """What a job's log holds, and so need not be looked for again."""

    finding: bool = False
    nan_note: bool = False
    leaks: tuple[Growing, ...] = ()  # the fastest of each note on memory

    def is_news(self, leak: Growing) -> bool:
        rates = [told.per_second for told in self.leaks if told.on_device == leak.on_device]
        return leak.per_second >= MUCH_MORE * max(rates, default=0)


class Speaker:
    """Carries out one judgement. Its caller sees to it that no other agent does so at the same time."""

    def __init__(
        self, judge: Judge, abort_on: AbortOn, fds: Mapping[str, int], milestones: Milestones, copy: TraceCopy
    ) -> None:
        self._judge, self._abort_on, self._fds = judge, abort_on, fds
        self._milestones, self._copy = milestones, copy

    def speak(self, meeting: MeetingPlace, said: Said) -> Said:
        """Diagnose the job, and say what is new. Raises OSError or AllranksError if it cannot be read."""
        time.sleep(records.flush_seconds(meeting.size) + _MARGIN_SECONDS)
        cell, verdict = self._diagnose(meeting)
        has_finding = bool(verdict.findings) and _is_certain(cell, verdict.findings[0])
        note = _nan_note(cell, verdict)
        leaks, leak_notes = _new_leaks(verdict, said)
        if has_finding and not said.finding:
            self._judge.announce_early(meeting, cell, verdict)  # with its notes
        else:
            if note and not said.nan_note:
                meeting.tell("nan", note)
            if leaks:
                meeting.tell(f"memory-{len(said.leaks) + 1}", leak_notes)
        causes = [finding.cause for finding in verdict.findings if _is_certain(cell, finding)]
        self._abort_on.order_if_covered(meeting, [*causes, *_nan_causes(cell)])
        return Said(said.finding or has_finding, said.nan_note or bool(note), said.leaks + leaks)

    def _diagnose(self, meeting: MeetingPlace) -> tuple[Cell, Verdict]:
        from allranks.diagnosis.verdict import diagnose
        from allranks.trace.reading.load import load_run

        place = self._copy.place
        if place is None or self._copy.is_in_place or not self._milestones.is_exiting:
            return self._judge.diagnose(meeting)
        if meeting.board.folder.storage is not place.folder.storage:
            return self._judge.diagnose(meeting)
        # Agents that have ended answer no roll call in a bucket, but they have stored all there.
        cell = load_run(place.folder).cell(RECORDED_CELL)
        return cell, diagnose(cell)

    def speak_alone(self, said: Said) -> Said:
        """The same for a process that has joined no job, and so can only turn NaN or leak."""
        from allranks.diagnosis.verdict import diagnose

        cell = self._own_cell(rank=0, size=1)
        verdict = diagnose(cell)
        note = _nan_note(cell, verdict)
        if note and not said.nan_note:
            tell_user(note)
        leaks, leak_notes = _new_leaks(verdict, said)
        if leaks:
            tell_user(leak_notes)
        self._abort_on.order_if_covered(None, _nan_causes(cell))
        return Said(nan_note=said.nan_note or bool(note), leaks=said.leaks + leaks)

    def speak_of_death(self) -> None:
        """Give the verdict on our rank's death, which no other agent sees, if its own trace decides that."""
        from allranks.diagnosis.notes.memory import leaks
        from allranks.diagnosis.verdict import diagnose
        from allranks.views.text import finding_text

        identity = self._milestones.identity
        if identity is None:
            return
        verdict = diagnose(self._own_cell(identity.rank, identity.size))
        if verdict.cause == Cause.CRASH:
            notes = as_notes(leaks(verdict.evidence))
            tell_user(joined("\n\n", [finding_text(verdict.findings[0]), notes, _OF_ONE_RANK]))

    def _own_cell(self, rank: int, size: int) -> Cell:
        from allranks.trace.reading.run import Run

        run = Run(size)
        run.apply(rank, Tail(self._fds).changes())
        return run.cell(RECORDED_CELL)


def _is_certain(cell: Cell, finding: Finding) -> bool:
    """Whether a finding needs no timeout, and tells more than the log does anyway."""
    if finding.waited is not None:
        return False
    if finding.cause == Cause.CRASH:  # JAX ends the survivors, and with them the store, before the timeout
        return all(cell.ranks[rank].seconds_behind for rank in finding.culprits)
    is_plain_error_of_all = finding.cause == Cause.ERROR and not (finding.culprits or finding.advice)
    return not is_plain_error_of_all


def _nan_note(cell: Cell, verdict: Verdict) -> str:
    """The note on a result that stays NaN, or with which the script has ended. Any other may yet recover."""
    from allranks.diagnosis.notes.nans import nan_results

    has_ended = any(seen.returned for seen in cell.ranks.values())
    if not (has_ended or _nan_causes(cell)):
        return ""
    return as_notes(nan_results(verdict.evidence))


def _new_leaks(verdict: Verdict, said: Said) -> tuple[tuple[Growing, ...], str]:
    """The leaks that the log lacks, and their notes. Growth that is not urgent waits for the end: it may level off."""
    from allranks.diagnosis.memory.wording import alike_leaks, leak_note

    cell = verdict.evidence.cell
    has_ended = any(seen.returned for seen in cell.ranks.values())
    new, notes = [], []
    for alike in alike_leaks(verdict.evidence.leaks):
        fastest = Growing(alike[0].on_device, alike[0].growth.per_second)
        if said.is_news(fastest) and (has_ended or any(leak.is_urgent for leak in alike)):
            new.append(fastest)
            notes.append(leak_note(cell, alike))
    return tuple(new), as_notes(notes)


def _nan_causes(cell: Cell) -> list[str]:
    """`nan` if a result stays so. That is no finding, but `--abort-on` takes it for one."""
    from allranks.diagnosis.state.nan_results import open_nan_results

    for seen in cell.ranks.values():
        if any(entry.stays for entry in open_nan_results(seen)):
            return [Cause.NAN]
    return []
