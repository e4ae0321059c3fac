"""A recorded job that does not form: its processes disagree on what it is, or some never join it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import TIE, Explanation, Fault, Side, minority
from allranks.diagnosis.state.lifecycle import meetings
from allranks.diagnosis.state.stacks import current_line
from allranks.english import label, subject
from allranks.ranges import MAX_RANKS, alike
from allranks.runtimes.messages import shorten
from allranks.trace.cell import Cell, RankCell
from allranks.trace.entries import JAX_INIT, MPI_INIT, Join, innermost_of_user

_MOVES_DATA = re.compile("reduce|bcast|gather|scatter|alltoall|barrier|send|recv|scan", re.IGNORECASE)
_LOOPBACK = re.compile(r"(localhost|127\.[0-9.]+|\[::1\]):")


@dataclass(kw_only=True)
class StartupFault(Fault):
    joins: Mapping[int, Join]
    argument: str = ""  # the one that the ranks disagree on


def _joins(cell: Cell, call: str) -> dict[int, Join]:
    return {rank: seen.joins[call] for rank, seen in cell.ranks.items() if call in seen.joins}


def _fault(
    cell: Cell, joins: Mapping[int, Join], culprits: tuple[int, ...], argument: str = "", *, is_final: bool = False
) -> StartupFault:
    shown = next(joins[rank] for rank in (*culprits, *joins) if rank in joins)
    waits = [stay.seconds for rank, stay in meetings(cell, at_exit=False).items() if rank in joins]
    return StartupFault(
        culprits=culprits,
        others=list(cell.ranks),
        site=innermost_of_user(shown.frames),
        waited=None if is_final else max(waits, default=0.0),
        joins=joins,
        argument=argument,
    )


def _sides(joins: Mapping[int, Join], describe: Callable[[Join], str]) -> list[Side]:
    shown = {rank: (describe(join), "", innermost_of_user(join.frames)) for rank, join in joins.items()}
    return [Side(tuple(ranks), *shown[ranks[0]]) for ranks in alike(shown)]


def _last_words(cell: Cell) -> list[str]:
    said = {rank: shorten(seen.messages[0].text) for rank, seen in cell.ranks.items() if seen.messages}
    return [f"In the error output of {label(ranks)}: {said[ranks[0]]}" for ranks in alike(said)[:2]]


# Each process is an MPI world of its own


def lone_worlds(cell: Cell) -> dict[int, Join]:
    return {rank: join for rank, join in _joins(cell, MPI_INIT).items() if join.size == 1 and join.launcher}


def foreign_launchers(evidence: Evidence) -> Iterator[StartupFault]:
    """A program may import mpi4py and never use it, above all if JAX connects its processes."""
    cell = evidence.cell
    joins = {rank: join for rank, join in lone_worlds(cell).items() if JAX_INIT not in cell.ranks[rank].joins}
    for rank, join in joins.items():
        seen = cell.ranks[rank]
        if _has_moved_data(cell, seen) or (seen.returned and join.launcher and join.launcher.is_mpi):
            yield _fault(cell, joins, (), is_final=True)
            return


def _has_moved_data(cell: Cell, seen: RankCell) -> bool:
    operations = (cell.tables.operations.get(key) for key in np.unique(seen.events["operation"]).tolist())
    return any(each and not each.program and _MOVES_DATA.search(each.name) and not each.user for each in operations)


def explain_launcher(evidence: Evidence, fault: StartupFault) -> Explanation:
    launcher = next(join.launcher for join in fault.joins.values() if join.launcher)
    details = ["MPI did not recognise the launcher, so every collective stays in its process, and sums are wrong."]
    if launcher.name == "srun":
        advice = "Give srun the protocol of mpi4py's MPI, such as --mpi=pmi2 or --mpi=pmix; `srun --mpi=list` has them."
    else:
        advice = "Use the mpiexec of the MPI that mpi4py loads: `python -m mpi4py --mpi-library` names it."
    if not launcher.is_mpi:
        details.append("If these tasks are meant to be independent, nothing is wrong.")
    summary = f"{launcher.name} started {launcher.size} processes, but each is rank 0 of 1 in an MPI world of its own"
    return Explanation(summary, _sides(fault.joins, lambda join: "MPI_Init gave rank 0 of 1"), details, advice)


# The arguments of jax.distributed.initialize


def _jobs(cell: Cell) -> list[dict[int, Join]]:
    """One launch may hold several jobs, each with a process 0 at a coordinator of its own."""
    joins = {rank: join for rank, join in _joins(cell, JAX_INIT).items() if None not in (join.rank, join.size)}
    if len({join.coordinator for join in joins.values() if join.rank == 0}) <= 1:
        return [joins] if joins else []
    return [{rank: joins[rank] for rank in ranks} for ranks in alike(joins, lambda join: join.coordinator)]


def unequal_arguments(evidence: Evidence) -> Iterator[StartupFault]:
    cell = evidence.cell
    for joins in _jobs(cell):
        is_over = any(cell.ranks[rank].death or cell.ranks[rank].returned for rank in joins)
        sizes = alike(joins, lambda join: join.size)
        if outsiders := _outsiders(joins):
            yield _fault(cell, joins, _at_fault_for(outsiders), "formed_size", is_final=True)
        elif len(sizes) > 1:
            yield _fault(cell, joins, _with_wrong_size(joins, sizes), "num_processes", is_final=True)
        elif doubles := _doubles(joins):
            # One address, such as localhost, may lead to a job on each host. Those would all join.
            yield _fault(cell, joins, doubles, "process_id", is_final=is_over)


def _outsiders(joins: Mapping[int, Join]) -> dict[int, Join]:
    return {rank: join for rank, join in joins.items() if join.formed_size}


def _at_fault_for(outsiders: Mapping[int, Join]) -> tuple[int, ...]:
    """Whether a job forms without a process is a matter of timing, so being left outside is no fault in itself."""
    join = next(iter(outsiders.values()))
    if join.size == join.formed_size:
        return tuple(outsiders)
    if join.launcher is None:
        return ()
    return (0,) if join.size == join.launcher.size else tuple(outsiders)


def _with_wrong_size(joins: Mapping[int, Join], sizes: list[list[int]]) -> tuple[int, ...]:
    """The launcher knows how many it started. Without one, the majority decides."""
    wrong = tuple(rank for rank, join in joins.items() if join.launcher and join.launcher.size != join.size)
    return wrong if 0 < len(wrong) < len(joins) else minority(sizes)


def _doubles(joins: Mapping[int, Join]) -> tuple[int, ...]:
    claimants = defaultdict(list)
    for rank, join in joins.items():
        claimants[join.rank].append(rank)
    if all(join.state == "done" for join in joins.values()):
        return ()
    return tuple(sorted(r for claimed, ranks in claimants.items() if len(ranks) > 1 for r in ranks if r != claimed))


def other_coordinators(evidence: Evidence) -> Iterator[StartupFault]:
    """Several addresses may lead to one coordinator, so they count only once all have come and still wait."""
    cell = evidence.cell
    for joins in _jobs(cell):
        addresses = alike(joins, lambda join: join.coordinator)
        if len(addresses) > 1 and joins.keys() & _waiting(cell).keys() and not _missing(cell, joins):
            host = next((join.coordinator for join in joins.values() if join.rank == 0), None)
            elsewhere = tuple(rank for rank, join in joins.items() if join.coordinator != host)
            yield _fault(cell, joins, minority(addresses) or elsewhere, "coordinator_address")


def explain_arguments(evidence: Evidence, fault: StartupFault) -> Explanation:
    joins, details = fault.joins, _last_words(evidence.cell)
    if fault.argument == "formed_size":
        outsiders = _outsiders(joins)
        size = next(iter(outsiders.values())).formed_size
        summary = f"process 0 formed a job of {size}, and {subject(outsiders, 'is', 'are')} left outside"
        sides = _sides(joins, lambda join: f"initialize(num_processes={join.size}, process_id={join.rank})")
        advice = "Give all processes the same num_processes, the number that is launched, and each its own process_id."
    elif fault.argument == "process_id":
        claimed = sorted({joins[rank].rank or 0 for rank in fault.culprits})
        sharing = {rank: join for rank, join in joins.items() if join.rank in claimed}
        summary = f"{label(sharing)} claim the same process_id in jax.distributed.initialize"
        sides = _sides(sharing, lambda join: f"initialize(process_id={join.rank})")
        advice = "Each process needs its own id. Take it from the launcher's global rank, not from one within a host."
    elif fault.argument == "num_processes":
        summary = "the ranks pass different num_processes to jax.distributed.initialize"
        sides = _sides(joins, lambda join: f"initialize(num_processes={join.size})")
        advice = "All must pass the number of processes that is launched."
    else:
        summary = "the ranks pass different coordinator addresses to jax.distributed.initialize, and never meet"
        sides = _sides(joins, lambda join: f"initialize(coordinator_address={join.coordinator!r})")
        advice = "All must pass the host and port of process 0. Choose them once, outside the script, and not per rank."
    return Explanation(summary, sides, details if fault.culprits else [*details, TIE], advice)


# Processes that do not come


def _waiting(cell: Cell) -> dict[int, Join]:
    """The ranks inside a start-up call. Where there are two, the one that more ranks are in."""
    inside = {rank: cell.ranks[rank].joins[stay.call] for rank, stay in meetings(cell, at_exit=False).items()}
    ranks = max(alike(inside, lambda join: join.call), key=len, default=[])
    return {rank: inside[rank] for rank in ranks}


def _missing(cell: Cell, joins: Mapping[int, Join]) -> set[int]:
    """The numbers of the processes that are awaited, and that no process has claimed."""
    first = next(iter(joins.values()))
    if first.call == MPI_INIT:
        return set(range(first.launcher.size if first.launcher else 0)) - _joins(cell, MPI_INIT).keys()
    claims = {join.rank for join in _joins(cell, JAX_INIT).values()}
    return set(range(min(first.size or 0, MAX_RANKS))) - claims


def _elsewhere(cell: Cell, joins: Mapping[int, Join]) -> dict[int, RankCell]:
    """The traced processes that have yet to make the call, if any is awaited."""
    call = next(iter(joins.values())).call
    ranks = {rank: seen for rank, seen in cell.ranks.items() if call not in seen.joins}
    return ranks if _missing(cell, joins) else {}


def absent_processes(evidence: Evidence) -> Iterator[StartupFault]:
    cell = evidence.cell
    if joins := _waiting(cell):
        missing, elsewhere = _missing(cell, joins), _elsewhere(cell, joins)
        if ended := tuple(rank for rank, seen in elsewhere.items() if seen.ended and not seen.error):
            yield _fault(cell, joins, ended, is_final=len(elsewhere) - len(ended) < len(missing))
        elif len(missing) > len(elsewhere):
            yield _fault(cell, joins, tuple(sorted(missing - elsewhere.keys())))


def late_processes(evidence: Evidence) -> Iterator[StartupFault]:
    cell = evidence.cell
    joins = _waiting(cell)
    elsewhere = _elsewhere(cell, joins) if joins else {}
    if late := tuple(rank for rank, seen in elsewhere.items() if not (seen.ended or seen.death)):
        fault = _fault(cell, joins, late)
        fault.site = current_line(cell.ranks[late[0]]) or fault.site
        yield fault


def unconnected_processes(evidence: Evidence) -> Iterator[StartupFault]:
    if (joins := _waiting(evidence.cell)) and not _missing(evidence.cell, joins):
        yield _fault(evidence.cell, joins, ())


def _describe(join: Join) -> str:
    if join.call == JAX_INIT and join.size:
        return f"initialize({join.coordinator!r}, num_processes={join.size})"
    return join.call


def _waits_in(joins: Mapping[int, Join]) -> str:
    return f"{subject(joins, 'waits', 'wait')} in {next(iter(joins.values())).call}"


def explain_absent(evidence: Evidence, fault: StartupFault) -> Explanation:
    cell, first = evidence.cell, next(iter(fault.joins.values()))
    details, launcher = [], first.launcher
    if fault.culprits[0] in cell.ranks and first.call not in cell.ranks[fault.culprits[0]].joins:
        state, advice = "ended without it", "Every process must make this call. Look for a branch or an exit above it."
    elif launcher and first.size and launcher.size < first.size:
        state, advice = "not started", f"Start {first.size} processes, or pass num_processes={launcher.size}."
        details.append(f"num_processes is {first.size}, and the launcher started {launcher.size}.")
    else:
        state, advice = "no trace", "Check that all processes start, each with its own id, and under allranks record."
        details.append("It may not have started, may be stuck before the call, or may not see the trace's folder.")
    summary = f"{subject(fault.culprits, 'never joins', 'never join')} the job, while {_waits_in(fault.joins)}"
    sides = [*_sides(fault.joins, _describe), Side(fault.culprits, state)]
    return Explanation(summary, sides, [*details, *_last_words(cell)], advice)


def explain_late(evidence: Evidence, fault: StartupFault) -> Explanation:
    lines = {rank: current_line(evidence.cell.ranks[rank]) for rank in fault.culprits}
    sides = [Side(tuple(ranks), "in host code", frame=lines[ranks[0]]) for ranks in alike(lines)]
    return Explanation(
        f"{subject(fault.culprits, 'stays', 'stay')} in host code while {_waits_in(fault.joins)}",
        [*sides, *_sides(fault.joins, _describe)],
        advice="Its stack shows what holds it. If it is only slow, make the call first of all, or raise --timeout.",
    )


def explain_unconnected(evidence: Evidence, fault: StartupFault) -> Explanation:
    joins, first = fault.joins, next(iter(fault.joins.values()))
    details = ["Ruled out: all processes made the call, and their arguments agree."]
    if first.call == MPI_INIT:
        advice = "Look below the program: at MPI's choice of network, a firewall, and the launcher's protocol."
    elif first.size is None or not first.coordinator:
        details = []
        advice = "JAX is still detecting the cluster. Pass coordinator_address, num_processes and process_id."
    elif _LOOPBACK.match(first.coordinator) and len({join.host for join in joins.values()}) > 1:
        advice = f"The ranks are on several hosts, and {first.coordinator} is each one's own. Name that of process 0."
    else:
        advice = (
            f"Check that {first.coordinator} is the host of process 0, that coordinator_bind_address has the same "
            "port, that no firewall blocks it, and that no http_proxy or https_proxy is set."
        )
    summary = f"{_waits_in(joins)}, and cannot connect" if len(joins) > 1 else _waits_in(joins)
    return Explanation(summary, _sides(joins, _describe), [*details, *_last_words(evidence.cell)], advice)
