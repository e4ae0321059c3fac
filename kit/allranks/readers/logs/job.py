"""What the logged calls say about a job, and what they leave open.

The diagnosis takes every open call for a wait that never ended. So where `hangs` finds that the log does not show
this, or where its calls cannot be compared, the open calls are told in words and kept out of the records.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from allranks.diagnosis.faults import Cause
from allranks.diagnosis.findings import Finding, Verdict
from allranks.diagnosis.verdict import diagnose
from allranks.english import label, subject
from allranks.ranges import alike
from allranks.readers.logs import hangs
from allranks.readers.logs.calls import MAX_MPI_RANKS, Calls, History, Place
from allranks.readers.logs.events import TICK, Transcriber
from allranks.readers.logs.failures import Failure
from allranks.readers.logs.numbering import Numbering, number_collectives
from allranks.readers.logs.pairing import Pairing, pair
from allranks.readers.logs.text import LogFile
from allranks.readers.logs.wording import quotation
from allranks.trace.cell import LOG, Cell, RankCell
from allranks.trace.entries import Error, Return

_MAX_GROUPS = 3

LIMITS = (
    "A log shows only the calls of mpi4jax, without their communicators, and cannot tell whether a silent rank "
    "ended, died, compiles or waits in mpi4py. This verdict assumes one communicator, and that the job hung where "
    "the log ends. `allranks record` needs neither assumption."
)


def as_cell(calls: Calls, failures: Sequence[Failure], files: Sequence[LogFile]) -> Cell:
    """`failures` are those that other lines of the log tell of, and that the job did not outlive."""
    histories = calls.ranks
    has_ended = hangs.went_no_further(histories, failures)
    _mark_failures(calls)
    numbering = number_collectives(histories, has_ended=has_ended)
    if shared := [rank for rank, history in histories.items() if history.shared]:
        numbering.doubt = f"several processes or threads write as {label(shared)}"
    if numbering.doubt:
        cell = _cell(calls, Numbering({}), Pairing())
        cell.problems = (
            f"The calls were not compared: {numbering.doubt}. That happens with sub-communicators, which a log does "
            "not name, with the logs of several runs, and with files that were copied at different moments. "
            f"`allranks record` tells them apart.{_inside(histories)}",
        )
        cell.loose_end = "the calls in the log could not be compared"
        return cell
    cut = numbering.shifted or any(history.cut for history in histories.values())
    _finish_one_line_calls(histories, numbering)
    pairing = pair(histories, cut=cut or calls.trimmed)
    cell = _cell(calls, numbering, pairing)
    notes = list(_on_the_start(calls, numbering, cut=cut or bool(pairing.unpaired)))
    verdict = diagnose(cell)
    evidence = verdict.evidence
    is_faulty = calls.failures or any(alignment.first_unequal_call for alignment in evidence.alignments.values())
    if not is_faulty and evidence.graph.all:
        doubt = ""
        if sign := hangs.sign_of_a_cut(evidence, numbering, pairing, files):
            doubt = f"The log does not show whether the job hung: {sign}."
        elif not has_ended and not hangs.can_never_complete(evidence, histories, counted=pairing.counted):
            doubt = _if_it_hung(calls, verdict.findings[0], files)
        if doubt:
            notes.insert(0, doubt)
            cell = _cell(calls, numbering, pairing, without_open=True)
            cell.loose_end = f"the log ends while {_waits_in_words(verdict, histories)}"
    elif not is_faulty:
        notes += _on_uneven_ends(numbering)
    cell.problems = tuple(notes)
    return cell


def deciding_lines(calls: Calls, finding: Finding) -> list[Place]:
    """Return the line of one call from each side of a finding, and those of MPI's errors."""
    lines = [line for _, _, line in calls.failures.values()][:1]
    for side in finding.sides:
        rank = side.ranks[0]
        own = calls.ranks[rank].calls if rank in calls.ranks else []
        marked = [call for call in own if (call.start or call.end) * TICK == finding.marks.get(rank)]
        lines += [call.line for call in marked or own[-1:]]
    return sorted(set(lines))


def _mark_failures(calls: Calls) -> None:
    for rank, (name, code, _) in calls.failures.items():
        for call in calls.ranks[rank].calls[-1:]:
            if call.signature.name == name and not call.end:
                call.code, call.finished = code, True


def _finish_one_line_calls(histories: Mapping[int, History], numbering: Numbering) -> None:
    """A rank's last call may have no "done" line by its spelling. It counts as open only if it lacks a partner."""
    reached = min((max(numbering.positions.get(rank, [0])) for rank in histories), default=0)
    for rank, history in histories.items():
        for call in history.calls[-1:]:
            met = numbering.positions.get(rank, {}).get(reached) is call
            if not call.expects_done_line and (met or call.signature.name == "Send"):
                call.finished = True


def _cell(calls: Calls, numbering: Numbering, pairing: Pairing, *, without_open: bool = False) -> Cell:
    signatures = {call.signature for history in calls.ranks.values() for call in history.calls}
    named = {*calls.ranks, *(r.root for r in signatures), *(t.peer for r in signatures for t in r.transfers)}
    size = max((rank for rank in named if 0 <= rank < MAX_MPI_RANKS), default=0) + 1
    transcriber = Transcriber(size, pairing.transfers)
    ranks = {}
    for rank, history in sorted(calls.ranks.items()):
        shown = [call for call in history.calls if call.finished or not without_open]
        events = transcriber.events(shown, numbering.positions.get(rank, {}))
        now = max((call.end or call.start for call in history.calls), default=0) * TICK
        seen = ranks[rank] = RankCell(rank, events, now, origin=int(events["start"].min(initial=now)))
        if rank in calls.failures:
            name, code, _ = calls.failures[rank]
            message = f"MPI_{name} returned error code {code}"
            seen.returned = Return(1, now, Error("MPI error", message, traceback=message))
    return Cell(1, "", size, ranks, transcriber.tables, source=LOG)


def _waits_in_words(verdict: Verdict, histories: Mapping[int, History]) -> str:
    """Such as `ranks 0,2 wait for rank 1 in MPI_Barrier`."""
    calls = hangs.open_calls(histories)
    awaited = {wait.rank: wait.missing for wait in verdict.evidence.graph.all if wait.missing}
    groups = alike({rank: (str(call.signature), awaited.get(rank)) for rank, call in calls.items()})
    parts = []
    for ranks in groups[:_MAX_GROUPS]:
        others = awaited.get(ranks[0], frozenset()).difference(ranks)
        who = f"{subject(ranks, 'waits', 'wait')} for {label(others)}" if others else subject(ranks, "is", "are")
        parts.append(f"{who} in {calls[ranks[0]].signature}")
    return ", and ".join([*parts, "so on"] if len(groups) > _MAX_GROUPS else parts)


def _if_it_hung(calls: Calls, finding: Finding, files: Sequence[LogFile]) -> str:
    """Give the verdict that the log would have if the job stood where it ends."""
    is_routine = all(hangs.is_routine(calls.ranks[rank]) for rank in hangs.open_calls(calls.ranks))
    routine = "Such a wait has ended before in this log. " if is_routine else ""
    advice = f" {finding.advice}" if finding.cause is not Cause.RUNTIME else ""
    return (
        "The log does not show whether the job hung: that of a healthy job may stop in the same way. "
        f"{routine}If the job does stand there, the cause is `{finding.cause}`: {finding.summary}.{advice}\n"
        f"{quotation(deciding_lines(calls, finding), files)}\n"
        "A line that tells how the job ended, such as Slurm's or `^C`, would decide. Pass its stderr too."
    )


def _inside(histories: Mapping[int, History]) -> str:
    waiting = {rank: call.signature for rank, call in hangs.open_calls(histories).items()}
    parts = [f"{subject(group, 'is', 'are')} in {waiting[group[0]]}" for group in alike(waiting, str)[:_MAX_GROUPS]]
    return f" At its end, {' and '.join(parts)}." if parts else ""


def _on_the_start(calls: Calls, numbering: Numbering, *, cut: bool) -> Iterator[str]:
    if cut:
        how = f" The ranks were lined up by {numbering.basis}." if numbering.basis else ""
        yield f"The start of the log is cut off, so collectives are counted from its first one.{how}"
    if calls.trimmed:
        kept = max(len(history.calls) for history in calls.ranks.values())
        yield f"The log is long: only the last {kept:,} calls of each rank were compared."


def _on_uneven_ends(numbering: Numbering) -> Iterator[str]:
    reached = {rank: max(own) for rank, own in numbering.positions.items()}
    furthest = max(reached.values(), default=0)
    if behind := [rank for rank, position in reached.items() if position < furthest]:
        yield (
            f"The lines of {label(behind)} stop short of collective {furthest}, which others completed. "
            "Nobody waits: the output may be cut off, or those calls may be missing."
        )
