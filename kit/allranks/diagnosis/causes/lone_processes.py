"""`mismatch`: a launcher has started several processes of one JAX program, and none joins the others.

The tasks of a sweep look the same from outside. So this is a finding only where all were started alike, nothing in the
source gives them different work, and the program has tried to join or cannot. `notes.startup` tells of the rest.
"""

from __future__ import annotations

from collections.abc import Iterator

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import Doing, Explanation, Fault, sides_doing
from allranks.diagnosis.grouping import differ, first_value
from allranks.trace.cell import Cell, RankCell
from allranks.trace.entries.base import Frame, innermost_of_user
from allranks.trace.entries.startup import JAX_INIT, Alone

ARGUMENTS = "Under a launcher that JAX does not know, pass coordinator_address, num_processes and process_id."


def lone_processes(cell: Cell) -> dict[int, Alone]:
    """The ranks that have started JAX by themselves, if no rank joins a job or tries to."""
    if any(map(_joins, cell.ranks.values())):
        return {}
    lone = {rank: seen.backend.alone for rank, seen in cell.ranks.items() if seen.backend and seen.backend.alone}
    launchers = [alone.launcher for alone in lone.values()]
    if any(launcher.is_exact for launcher in launchers) or differ(launcher.rank for launcher in launchers):
        return lone
    return {}  # a variable such as RANK may be left over, so it takes two numbers to show that several were started


def _joins(seen: RankCell) -> bool:
    return seen.has_joined or any(join.state == "entered" for join in seen.joins.values())


def _failed_call(cell: Cell) -> Frame | None:
    """A call of `initialize` whose error the program has caught."""
    for seen in cell.ranks.values():
        join = seen.joins.get(JAX_INIT)
        if join and join.state == "failed" and seen.backend:
            return innermost_of_user(join.frames)
    return None


def signs_of_one_job(cell: Cell, alone: Alone) -> list[str]:
    """Clauses on what shows that the program is meant to join."""
    signs = []
    if failed := _failed_call(cell):
        signs.append(f"goes on after initialize has failed at {failed}")
    elif alone.initialize:
        signs.append(f"uses JAX without having called initialize at {alone.initialize}")
    if alone.about_processes:
        signs.append(f"deals with other processes at {alone.about_processes}")
    if alone.about_all_devices:
        signs.append(f"spreads its work over devices at {alone.about_all_devices}")
    return signs


def sign_of_own_tasks(lone: dict[int, Alone]) -> str:
    """A clause on what may give each process other work; empty if nothing does."""
    if differ(alone.arguments for alone in lone.values()):
        return "their arguments differ"
    if differ(alone.environment for alone in lone.values()):
        return "their environment variables or working directories differ"
    if line := first_value(lone).own_task:
        return f"each may get work of its own at {line}"
    if not first_value(lone).launcher.size:
        return "this launcher is often used for independent tasks"
    return ""


def is_meant_to_join(cell: Cell, lone: dict[int, Alone]) -> bool:
    """Whether they look like one job, by at least two traces. One does not show that they were started alike."""
    return len(lone) >= 2 and looks_like_one_job(cell, lone)


def looks_like_one_job(cell: Cell, lone: dict[int, Alone]) -> bool:
    if sign_of_own_tasks(lone):
        return False
    if _failed_call(cell):
        return True
    alone = first_value(lone)
    if alone.initialize and not alone.looks_for_cluster:  # it can run either way, and its user has chosen
        return False
    return len(signs_of_one_job(cell, alone)) >= 2


def never_joined(evidence: Evidence) -> Iterator[Fault]:
    cell = evidence.cell
    lone = lone_processes(cell)
    if is_meant_to_join(cell, lone):
        rank, alone = next(iter(lone.items()))
        site = _failed_call(cell) or alone.condition or alone.initialize or _start_of_backend(cell.ranks[rank])
        yield Fault(others=list(cell.ranks), site=site)


def _start_of_backend(seen: RankCell) -> Frame | None:
    assert seen.backend
    return innermost_of_user(seen.backend.frames)


def loose_end(cell: Cell) -> str:
    """Words that keep an undecided verdict from beginning with "no divergence"."""
    lone = lone_processes(cell)
    if lone and signs_of_one_job(cell, first_value(lone)):
        return "the processes never joined one JAX job"
    return ""


def headline(alone: Alone) -> str:
    launcher = alone.launcher
    count = launcher.size if launcher.is_exact else "several"
    return f"{launcher.name} started {count} processes, but they never joined one JAX job"


def explain(evidence: Evidence, fault: Fault) -> Explanation:
    cell = evidence.cell
    lone = lone_processes(cell)
    alone = first_value(lone)
    doings = {rank: Doing("started JAX alone", frame=_start_of_backend(cell.ranks[rank])) for rank in lone}
    details = [
        "Each is process 0 of 1, so its sums and means cover only its own data, and all write what process 0 writes.",
        f"The program {' and '.join(signs_of_one_job(cell, alone)[:2])}. Nothing gives its processes different work, "
        "as far as arguments, environment and source show. If they are meant to be independent, nothing is wrong.",
    ]
    return Explanation(headline(alone), sides_doing(doings), details, f"{remedy(cell, alone)} {ARGUMENTS}")


def remedy(cell: Cell, alone: Alone) -> str:
    if _failed_call(cell):
        return "Let the error of jax.distributed.initialize end the program, and mend what it says."
    if alone.condition:
        where = alone.condition.with_code()
        return f"jax.distributed.initialize depends on {where}\nMake all processes call it, before they use JAX."
    if alone.initialize:
        return f"Make all processes reach jax.distributed.initialize at {alone.initialize}, before they use JAX."
    return "Call jax.distributed.initialize() on all processes, right after `import jax`."
