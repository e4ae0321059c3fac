"""From the arguments of `allranks peek` to its report."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence

import msgspec

from allranks.diagnosis.verdict import diagnose
from allranks.errors import AllranksError
from allranks.readers.stacks import slurm, watching
from allranks.readers.stacks.discovery import Tree
from allranks.readers.stacks.reader import JobEndedError, as_cell
from allranks.report import Report
from allranks.trace.cell import Cell


def peek(pids: Sequence[int], slurm_job: str | None) -> Report:
    """Watch a running job, and return the verdict on its stacks.

    The job is given either by `pids`, of ranks or launchers on this host, or by the id of a `slurm_job`.
    """
    tree = Tree()
    processes = tree.named_ranks(pids)
    if slurm_job is None:
        slurm_job = slurm.step_of_srun(tree.family(pids))
        if slurm_job and processes:  # Open MPI starts local ranks itself, and uses srun for the other nodes
            slurm_job = slurm_job.partition(".")[0]
    if slurm_job is not None:
        return watch_until_sure(functools.partial(slurm.watch_job, slurm_job))

    noun = "processes" if len(pids) > 1 else "process"
    name = f"{noun} {', '.join(map(str, pids))}"
    if not processes:
        raise AllranksError(
            f"No Python program runs in or under {name}. Give the PID of a rank, or of a launcher that has ranks on "
            "this host."
        )
    return watch_until_sure(lambda seconds: as_cell(name, watching.watch(processes, seconds)))


def watch_until_sure(watch: Callable[[float], Cell]) -> Report:
    """Watch the job for some seconds, and once more for longer if the wait that this finds may end by itself.

    The second watch is a new one of all ranks, since those that wait may be on another host than the slow one.
    """
    cell = watch(watching.SECONDS)
    verdict = diagnose(cell)
    if not verdict.findings or not _may_pass(cell, verdict.findings[0].culprits):
        return Report(cell, verdict)

    print(f"allranks: this wait may end by itself. Watching for up to {watching.LONGEST:.0f} s more.", file=sys.stderr)
    try:
        cell = watch(watching.LONGEST)
    except JobEndedError:
        cell = _after_its_end(cell)
    return Report(cell, diagnose(cell))


def _may_pass(cell: Cell, culprits: Sequence[int]) -> bool:
    """Whether a longer watch may see the ranks go on. It cannot bring back one that is stopped or gone."""
    assert cell.sightings
    ranks = cell.sightings.ranks
    if any(rank not in ranks or ranks[rank].stopped for rank in culprits):
        return False
    return any(seen.may_go_on or seen.awaits_accelerator for seen in ranks.values())


def _after_its_end(cell: Cell) -> Cell:
    assert cell.sightings
    for rank, seen in cell.sightings.ranks.items():
        cell.sightings.ranks[rank] = msgspec.structs.replace(seen, ended=True)
    return cell
