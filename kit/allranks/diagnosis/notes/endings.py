"""Notes on where the ranks were when the evidence ends, and on what they left open."""

from __future__ import annotations

from collections.abc import Iterator

from allranks.diagnosis.causes import requests, shutdown, startup
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import MOST_NOTES, sentence
from allranks.diagnosis.grouping import first_value, variants
from allranks.diagnosis.state.lifecycle import is_exiting, meetings
from allranks.diagnosis.state.stacks import current_line
from allranks.english import label, subject
from allranks.trace.entries.base import at_line


def stopped_by_timeout(evidence: Evidence) -> Iterator[str]:
    if evidence.cell.cut == "timeout":
        for ranks, line in evidence.in_host_code():
            yield f"The timeout stopped {label(ranks)} in host code, at {line or 'an unknown line'}."


def stopped_by_interrupt(evidence: Evidence) -> Iterator[str]:
    if evidence.cell.cut != "interrupt":
        return
    for ranks, line in evidence.in_host_code():
        who = subject(ranks, "was", "were").capitalize()
        if line:
            yield f"{who} still at {line.with_code()}"
        else:
            yield f"{who} still running"
    exiting, ended = [], []
    for rank, seen in evidence.cell.ranks.items():
        if is_exiting(seen):
            exiting.append(rank)
        elif seen.returned:
            ended.append(rank)
    if exiting:
        yield sentence(f"{subject(exiting, 'was', 'were')} still joining threads or running exit hooks")
    if ended:
        yield sentence(f"{label(ended)} had ended")


def unfinished_trace(evidence: Evidence) -> Iterator[str]:
    cell = evidence.cell
    if cell.recorded and cell.unfinished:
        yield (
            f"The trace does not show that {label(cell.unfinished)} ended. Unless the job still runs, the rest is "
            "missing: it was killed together with its agents, or the folder could no longer be written."
        )


def still_starting(evidence: Evidence) -> Iterator[str]:
    if starting := meetings(evidence.cell, at_exit=False):
        yield sentence(f"{subject(starting, 'is', 'are')} still in {first_value(starting).call}")


def waiting_at_exit(evidence: Evidence) -> Iterator[str]:
    if late := shutdown.late_ranks(evidence.cell):
        words = f"the others wait at exit for {label(late)}"
        if line := current_line(evidence.cell.ranks[late[0]]):
            words += f", last seen at {line}"
        yield sentence(words)


def lone_worlds(evidence: Evidence) -> Iterator[str]:
    if lone := startup.lone_worlds(evidence.cell):
        yield f"MPI reports a world size of 1 on {label(lone)}, though the launcher started several processes."


def deaths_after_exit(evidence: Evidence) -> Iterator[str]:
    ways = {}
    for rank, seen in evidence.cell.ranks.items():
        if seen.exited and seen.exited.is_fault:
            ways[rank] = seen.exited.how
    for ranks, how in variants(ways)[:MOST_NOTES]:
        yield f"After the script and its exit hooks had ended, {label(ranks)} died: {how}."


def open_requests(evidence: Evidence) -> Iterator[str]:
    if calls := requests.open_requests(evidence):
        call = calls[min(calls)]
        who = subject(calls, "has", "have").capitalize()
        yield (
            f"{who} not waited for the request of {call.operation.name}{at_line(call.frame)}. "
            "Until that is done, MPI may still use its buffer."
        )
