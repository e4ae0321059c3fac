"""What the logged calls say about a job, and what they leave open.

The diagnosis takes every open call for a wait that never ended. So where the log shows that it merely stops
early, or where its calls cannot be compared, the open calls are told in a note and kept out of the records.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.findings import Finding
from allranks.logs.calls import MAX_RANKS, SYNCHRONISING, Calls, History, Place
from allranks.logs.events import TICK, Transcriber
from allranks.logs.formats.calls import is_torn
from allranks.logs.numbering import Numbering, number_collectives
from allranks.logs.pairing import Pairing, pair
from allranks.logs.text import LogFile
from allranks.trace.cell import Cell, RankCell
from allranks.trace.entries import Error, Return
from allranks.trace.ranges import alike, label, subject
from allranks.trace.records import Kind

LIMITS = (
    "A log shows only the calls of mpi4jax, without their communicators, and cannot tell whether a silent rank "
    "ended, died, compiles or waits in mpi4py. This verdict assumes one communicator, and that the job hung where "
    "the log ends. `allranks record` needs neither assumption."
)


def as_cell(calls: Calls, files: Sequence[LogFile]) -> Cell:
    histories = calls.ranks
    _mark_failures(calls)
    numbering = number_collectives(histories)
    if shared := [rank for rank, history in histories.items() if history.shared]:
        numbering.doubt = f"several processes or threads write as {label(shared)}"
    if numbering.doubt:
        cell = _cell(calls, Numbering({}), Pairing())
        cell.problems = (
            f"The calls were not compared: {numbering.doubt}. That happens with sub-communicators, which a log does "
            f"not name, and with the logs of several runs. `allranks record` tells them apart.{_inside(histories)}",
        )
        return cell
    cut = numbering.shifted or any(history.cut for history in histories.values())
    _finish_one_line_calls(histories, numbering)
    pairing = pair(histories, cut=cut or calls.trimmed)
    cell = _cell(calls, numbering, pairing)
    notes = list(_on_the_start(calls, numbering, cut=cut or bool(pairing.unpaired)))
    evidence = Evidence(cell)
    differs = any(alignment.first_unequal_call for alignment in evidence.alignments.values())
    if not differs and not calls.failures and evidence.graph.all:
        if reason := _why_no_hang_shows(evidence, numbering, pairing, files):
            notes.append(f"The log does not show whether the job hung: {reason}.{_inside(histories)}")
            cell = _cell(calls, numbering, pairing, without_open=True)
    elif not differs and not calls.failures:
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
    size = max((rank for rank in named if 0 <= rank < MAX_RANKS), default=0) + 1
    transcriber = Transcriber(size, pairing.transfers)
    ranks = {}
    for rank, history in sorted(calls.ranks.items()):
        shown = [call for call in history.calls if call.finished or not without_open]
        events = transcriber.events(shown, numbering.positions.get(rank, {}))
        now = max((call.end or call.start for call in history.calls), default=0) * TICK
        seen = ranks[rank] = RankCell(rank, events, now, origin=int(events["start"].min(initial=now)))
        if rank in calls.failures:
            name, code, _ = calls.failures[rank]
            seen.returned = Return(1, now, Error("MPI error", f"MPI_{name} returned error code {code}"))
    return Cell(1, "", size, ranks, transcriber.tables, cut="log")


def _why_no_hang_shows(evidence: Evidence, numbering: Numbering, pairing: Pairing, files: Sequence[LogFile]) -> str:
    if any(file.damage or is_torn(file.last_line) for file in files):
        return "it breaks off in the middle of a line"
    if evidence.cell.size == 1:
        return "it holds the lines of one rank only"
    if pairing.uncounted:
        return "the files begin at different moments, so it is unknown which messages had been received"
    positions = numbering.positions
    met = max(
        (at for own in positions.values() for at, c in own.items() if c.finished and c.signature.name in SYNCHRONISING),
        default=0,
    )
    if behind := [rank for rank in evidence.cell.ranks if max(positions.get(rank, [0])) < met]:
        return f"the lines of {label(behind)} stop before a call that the others completed together with them"
    unfinished = {wait.rank for wait in evidence.graph.all if wait.missing}
    for wait in evidence.graph.all:
        if wait.missing or wait.rank in unfinished:
            continue
        if wait.call.kind != Kind.COLLECTIVE:
            return f"it ends while a message of rank {wait.rank} is on its way"
        if any(call.finished for own in positions.values() if (call := own.get(wait.call.seq))):
            return f"it ends in a call that all ranks entered and some completed, and rank {wait.rank} may only be late"
    return ""


def _inside(histories: Mapping[int, History]) -> str:
    waiting = {rank: call.signature for rank, h in histories.items() for call in h.calls[-1:] if not call.finished}
    parts = [f"{subject(group, 'is', 'are')} in {waiting[group[0]]}" for group in alike(waiting, str)[:4]]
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
