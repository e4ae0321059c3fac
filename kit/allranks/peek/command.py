"""From the arguments of `allranks peek` to its report."""

from __future__ import annotations

from collections.abc import Sequence

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.findings import Verdict
from allranks.errors import AllranksError
from allranks.peek import slurm, watching
from allranks.peek.discovery import Tree
from allranks.peek.numbering import Job, number
from allranks.peek.verdict import judge
from allranks.peek.wording import notes_on_evidence
from allranks.report import Report
from allranks.trace.cell import NO_EVENTS, Cell, RankCell
from allranks.trace.entries import Stack
from allranks.trace.tables import Tables


def peek(pids: Sequence[int], slurm_job: str | None) -> Report:
    tree = Tree()
    processes = tree.named_ranks(pids)
    if slurm_job is None:
        slurm_job = slurm.step_of_srun(tree.family(pids))
        if slurm_job and processes:  # Open MPI starts local ranks itself, and uses srun for the other nodes
            slurm_job = slurm_job.partition(".")[0]

    if slurm_job is not None:
        survey = slurm.survey(slurm_job, watching.SECONDS)
        return report(f"Slurm job {slurm_job}", number(survey.sightings), survey.gaps, everywhere=not survey.gaps)
    name = f"process{'es' if len(pids) > 1 else ''} {', '.join(map(str, pids))}"
    if not processes:
        raise AllranksError(
            f"No Python program runs in or under {name}. Give the PID of a rank, or of a launcher that has ranks on "
            "this host."
        )
    return report(name, number(watching.watch(processes, watching.SECONDS)), [], everywhere=False)


def report(name: str, job: Job, gaps: Sequence[str], *, everywhere: bool) -> Report:
    """`everywhere` says that all hosts were searched, so that a rank which was not found does not run."""
    if not any(seen.place or seen.stopped for seen in job.ranks.values()):
        seen = next(iter(job.ranks.values()))
        if seen.ended:
            raise AllranksError("The job has just ended. Try `allranks report` on its log.")
        raise AllranksError(
            f"py-spy cannot read process {seen.process.pid}: {seen.failure}. "
            "If this Python is newer than py-spy, run `pip install --upgrade py-spy`."
        )
    cell = _as_cell(name, job)
    finding, remarks = judge(job, cell, everywhere=everywhere)
    notes = (*remarks, *gaps, *notes_on_evidence(job, everywhere=everywhere))
    return Report(cell, Verdict(Evidence(cell), (finding,) if finding else (), notes))


def _as_cell(name: str, job: Job) -> Cell:
    """A cell without records, which has only stacks."""
    ranks, tables = {}, Tables()
    for rank, seen in job.ranks.items():
        now = int(seen.seconds * 1e9)
        stack = Stack(now, seen.threads, seen.place.native if seen.place else ())
        ranks[rank] = RankCell(rank, NO_EVENTS, now, host=seen.process.host, stack=stack)
        tables.sources.update(seen.sources)
    return Cell(1, name, job.size, ranks, tables, cut="peek")
