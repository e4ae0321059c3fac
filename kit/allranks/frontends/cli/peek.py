"""From the arguments of `allranks peek` to its report."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence

import msgspec

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.findings import Verdict
from allranks.errors import AllranksError
from allranks.readers.stacks import slurm, watching
from allranks.readers.stacks.discovery import Tree
from allranks.readers.stacks.numbering import Job, number
from allranks.readers.stacks.sightings import JobEndedError, Survey
from allranks.readers.stacks.verdict import judge
from allranks.readers.stacks.wording import notes_on_evidence
from allranks.report import Report
from allranks.trace.cell import NO_EVENTS, STACKS, Cell, RankCell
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
        return _report(f"Slurm job {slurm_job}", functools.partial(slurm.survey, slurm_job), all_hosts=True)
    name = f"process{'es' if len(pids) > 1 else ''} {', '.join(map(str, pids))}"
    if not processes:
        raise AllranksError(
            f"No Python program runs in or under {name}. Give the PID of a rank, or of a launcher that has ranks on "
            "this host."
        )
    return _report(name, lambda seconds: Survey(watching.watch(processes, seconds), []), all_hosts=False)


def _report(name: str, watch: Callable[[float], Survey], *, all_hosts: bool) -> Report:
    """The second watch is a new one of all ranks, since those that wait may be on another host than the slow one."""
    survey = watch(watching.SECONDS)
    report, may_pass = _judged(name, survey, all_hosts=all_hosts)
    if not may_pass:
        return report
    print(f"allranks: this wait may end by itself. Watching for up to {watching.LONGEST:.0f} s more.", file=sys.stderr)
    try:
        return _judged(name, watch(watching.LONGEST), all_hosts=all_hosts)[0]
    except JobEndedError:
        ended = [msgspec.structs.replace(seen, ended=True) for seen in survey.sightings]
        return _judged(name, Survey(ended, survey.gaps), all_hosts=all_hosts)[0]


def _judged(name: str, survey: Survey, *, all_hosts: bool) -> tuple[Report, bool]:
    """Also returns whether a longer watch may see the wait end."""
    job = number(survey.sightings)
    everywhere = all_hosts and not survey.gaps  # so a rank that was not found does not run
    if not any(seen.place or seen.stopped for seen in job.ranks.values()):
        seen = next(iter(job.ranks.values()))
        if seen.ended:
            raise JobEndedError("The job has just ended. Try `allranks report` on its log.")
        raise AllranksError(
            f"py-spy cannot read process {seen.process.pid}: {seen.failure}. "
            "If this Python is newer than py-spy, run `pip install --upgrade py-spy`."
        )
    cell = _as_cell(name, job)
    outcome = judge(job, cell, everywhere=everywhere)
    cell.loose_end = outcome.loose_end
    findings = (outcome.finding,) if outcome.finding else ()
    notes = (*outcome.notes, *survey.gaps, *notes_on_evidence(job, everywhere=everywhere))
    return Report(cell, Verdict(Evidence(cell), findings, notes)), outcome.may_pass


def _as_cell(name: str, job: Job) -> Cell:
    """A cell without records, which has only stacks."""
    ranks, tables = {}, Tables()
    for rank, seen in job.ranks.items():
        now = int(seen.seconds * 1e9)
        stack = Stack(now, seen.threads, seen.place.native if seen.place else ())
        ranks[rank] = RankCell(rank, NO_EVENTS, now, host=seen.process.host, stack=stack)
        tables.sources.update(seen.sources)
    return Cell(1, name, job.size, ranks, tables, source=STACKS)
