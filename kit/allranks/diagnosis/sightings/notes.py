"""What a verdict on stacks says besides its finding: why there is none, where the ranks were, and what was not seen."""

from __future__ import annotations

from collections.abc import Iterator

from allranks.diagnosis.grouping import variants
from allranks.diagnosis.rule import Remarks
from allranks.diagnosis.sightings.standstill import Inconclusive, standstill_of
from allranks.diagnosis.sightings.wording import MOST_ROWS, RECORD, sides_seen
from allranks.diagnosis.waiting.nccl import read_nccl
from allranks.english import in_columns, label, subject
from allranks.trace.cell import Cell
from allranks.trace.sightings import Sightings, Stage


def remarks_on_sightings(cell: Cell, *, has_finding: bool) -> Remarks:
    job, remarks = cell.sightings, Remarks()
    assert job
    if not has_finding:
        inconclusive = _why_no_finding(job)
        remarks.add(inconclusive.note, loose_end=inconclusive.loose_end)
        remarks.add(overview(job))
    remarks.notes += read_nccl(cell).sentences
    remarks.notes += job.gaps
    remarks.notes += _on_the_evidence(job)
    return remarks


def _why_no_finding(job: Sightings) -> Inconclusive:
    found = standstill_of(job)
    if isinstance(found, Inconclusive):
        return found
    # This is the one standstill in which no rule finds a fault.
    return Inconclusive(
        f"From the host, {job.seconds:.0f} s of a long program look the same as a collective that hangs. Peek again "
        f"later. If no step has ended by then, the ranks may have launched different programs: {RECORD} tells.",
        f"{subject(found.waiting, 'waits for its', 'wait for their')} devices at one line",
    )


def overview(job: Sightings) -> str:
    rows = []
    for side in sides_seen(job)[:MOST_ROWS]:
        line = side.frame.with_code() if side.frame else ""
        rows.append([label(side.ranks), side.what, line])
    return f"Where the ranks were:\n{in_columns(rows)}"


def _on_the_evidence(job: Sightings) -> Iterator[str]:
    if job.numbering:
        yield job.numbering
    if all(seen.process.stage is Stage.PYTHON for seen in job.ranks.values()):
        yield "No process that was seen has loaded JAX or MPI, so these may not be the job's ranks."
    if job.unseen and not job.covers_all_hosts:
        yield (
            f"Only {len(job.ranks)} of {job.size} ranks were seen. The others have ended, never started, run on "
            "another host, or were not named. Give the launcher's PID, --job under Slurm, or peek on each host."
        )

    failures = {}
    guessed = []
    edited: set[str] = set()
    for rank, seen in job.ranks.items():
        if seen.failure and not seen.ended:
            failures[rank] = seen.failure
        if seen.place and seen.place.guessed and not seen.moved:
            guessed.append(rank)
        edited.update(seen.edited)
    for ranks, failure in variants(failures)[:MOST_ROWS]:
        yield f"py-spy cannot read {label(ranks)}: {failure}."
    if guessed:
        yield f"The native stack of {label(guessed)} was not read, so the line shown may be a call of JAX or MPI."
    if edited:
        files = ", ".join(sorted(edited))
        yield f"{files} changed after the job started, so the code shown may not be the code that runs."
    yield (
        f"peek has no history: it saw {job.seconds:.0f} s of stacks, and no earlier call. It left the job running. "
        "`allranks record` traces a whole run."
    )
