"""Notes on a job that has started otherwise than its user may think."""

from __future__ import annotations

from collections.abc import Iterator

from allranks.diagnosis.causes import children, fallback, lone_processes
from allranks.diagnosis.causes.error import early_backends
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.grouping import first_value
from allranks.english import label
from allranks.trace.entries.base import at_line
from allranks.trace.entries.startup import JAX_INIT
from allranks.trace.logged import LoggedLine

_LONGEST_QUOTE = 300


def cpus_for_accelerators(evidence: Evidence) -> Iterator[str]:
    cell = evidence.cell
    if cell.log and cell.log.fallbacks:
        lines = cell.log.fallbacks
        accelerator = "TPU" if "TPU" in lines[0].text else "GPU"
        quote = f"  line {lines[0].number} | {lines[0].whole.strip()[:_LONGEST_QUOTE]}"
        yield f"JAX fell back to CPUs in {_writers(lines)}:\n{quote}\n{fallback.remedy(accelerator)}"
    fallen = {rank: backend for rank, backend in fallback.backends(cell).items() if backend.unused}
    if fallen and not any(fallback.split_jobs(evidence)):
        words = [f"JAX fell back to CPUs on {label(fallen)}.", *fallback.reasons(fallen)]
        yield f"{' '.join(words)}\n{fallback.remedy(first_value(fallen).unused)}"


def _writers(lines: list[LoggedLine]) -> str:
    """Who wrote these lines. A rank's workers share its label, and may be meant to have no accelerator."""
    if ranks := {line.rank for line in lines if line.rank is not None}:
        return f"{label(ranks)}, or in child processes"
    return "several processes" if len(lines) > 1 else "a process"


def processes_that_never_joined(evidence: Evidence) -> Iterator[str]:
    cell = evidence.cell
    lone = lone_processes.lone_processes(cell)
    if not lone or early_backends(cell):
        return
    alone = first_value(lone)
    opening = f"{lone_processes.headline(alone)}, so nothing was compared."
    signs = lone_processes.signs_of_one_job(cell, alone)
    if not signs:
        yield f"{opening} That is right for independent tasks."
        return
    evidence_for = f"The program {' and '.join(signs[:2])}"
    if own_tasks := lone_processes.sign_of_own_tasks(lone):
        evidence_for += f", but {own_tasks}"
    doubt = "The evidence does not decide whether they should have: independent tasks are right not to."
    if lone_processes.is_meant_to_join(cell, lone):
        doubt = "This may be the reason for the above."
    yield f"{opening} {evidence_for}. {doubt} {lone_processes.remedy(cell, alone)}"


def jobs_of_one(evidence: Evidence) -> Iterator[str]:
    for seen in evidence.cell.ranks.values():
        join = seen.joins.get(JAX_INIT)
        if join and join.launcher and join.launcher.is_exact and (join.size, join.state) == (1, "done"):
            yield (
                f"This process is one of {join.launcher.size} that were started together, but formed a JAX job of its "
                f"own, with num_processes=1. Unless they are independent tasks, pass {join.launcher.size}."
            )
            return


def children_that_initialize(evidence: Evidence) -> Iterator[str]:
    spawned = {rank: child for rank, child in children.repeating_children(evidence.cell).items() if not child.is_forked}
    if spawned:
        child = first_value(spawned)
        yield (
            f"The worker that {label(spawned)} started{at_line(child.started_at)} calls jax.distributed.initialize "
            f"again{at_line(child.initialize)}. {children.SPAWN_ADVICE}"
        )
