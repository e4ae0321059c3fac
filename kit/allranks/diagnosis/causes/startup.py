"""A recorded job that does not form: its processes disagree on what it is, or some never join it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import TIE, Doing, Explanation, Fault, Side, minority, sides_doing
from allranks.diagnosis.grouping import differ, first_value, only, variants, without
from allranks.diagnosis.state.lifecycle import meetings
from allranks.diagnosis.state.stacks import current_line
from allranks.english import label, subject
from allranks.ranges import MAX_RANKS, alike
from allranks.runtimes import calls
from allranks.runtimes.messages import shorten
from allranks.trace.cell import Cell, RankCell
from allranks.trace.entries.base import innermost_of_user
from allranks.trace.entries.startup import JAX_INIT, MPI_INIT, Join


@dataclass(kw_only=True)
class StartupFault(Fault):
    joins: Mapping[int, Join]
    argument: str = ""  # the one that the ranks disagree on


def _joins(cell: Cell, call: str) -> dict[int, Join]:
    return {rank: seen.joins[call] for rank, seen in cell.ranks.items() if call in seen.joins}


def _fault(
    cell: Cell, joins: Mapping[int, Join], culprits: tuple[int, ...], argument: str = "", *, is_final: bool = False
) -> StartupFault:
    """The fault of a job whose ranks made these `joins`. Unless it `is_final`, it rests on their waiting."""
    shown = first_value(only(joins, culprits) or joins)
    fault = StartupFault(
        culprits=culprits, others=list(cell.ranks), site=innermost_of_user(shown.frames), joins=joins, argument=argument
    )
    if not is_final:
        stays = only(meetings(cell, at_exit=False), joins)
        fault.waited = max((stay.seconds for stay in stays.values()), default=0.0)
    return fault


def _sides(joins: Mapping[int, Join], describe: Callable[[Join], str]) -> list[Side]:
    doings = {rank: Doing(describe(join), frame=innermost_of_user(join.frames)) for rank, join in joins.items()}
    return sides_doing(doings)


def _last_words(cell: Cell) -> list[str]:
    said = {rank: shorten(seen.messages[0].text) for rank, seen in cell.ranks.items() if seen.messages}
    return [f"In the error output of {label(ranks)}: {text}" for ranks, text in variants(said)[:2]]


# Each process is an MPI world of its own


def lone_worlds(cell: Cell) -> dict[int, Join]:
    """The ranks that a launcher started, and to which MPI reports a world size of 1."""
    return {rank: join for rank, join in _joins(cell, MPI_INIT).items() if join.size == 1 and join.launcher}


def foreign_launchers(evidence: Evidence) -> Iterator[StartupFault]:
    """Lone worlds that matter. A program may import mpi4py and never use it, above all if JAX connects its ranks."""
    cell = evidence.cell
    joins = without(lone_worlds(cell), _joins(cell, JAX_INIT))
    if any(_needs_one_world(cell, cell.ranks[rank], join) for rank, join in joins.items()):
        yield _fault(cell, joins, (), is_final=True)


def _needs_one_world(cell: Cell, seen: RankCell, join: Join) -> bool:
    """Whether a rank has moved data through MPI, or has ended under a launcher that meant to form one world."""
    for key in np.unique(seen.events["operation"]).tolist():
        operation = cell.tables.operations.get(key)
        if operation is None or operation.program or operation.user:
            continue
        call = calls.find(operation.name)
        if call and call.moves_data:
            return True
    if join.launcher is None or not seen.returned:
        return False
    return join.launcher.is_mpi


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
    """The joins of each job. One launch may hold several, each with a process 0 at a coordinator of its own."""
    joins = {rank: join for rank, join in _joins(cell, JAX_INIT).items() if None not in (join.rank, join.size)}
    if not joins:
        return []
    if not differ(_hosted_addresses(joins)):
        return [joins]
    return [only(joins, ranks) for ranks in alike(joins, lambda join: join.coordinator)]


def _hosted_addresses(joins: Mapping[int, Join]) -> list[str]:
    """The coordinator addresses that those passed which call themselves process 0."""
    return [join.coordinator for join in joins.values() if join.rank == 0]


def unequal_arguments(evidence: Evidence) -> Iterator[StartupFault]:
    """Ranks that disagree on the size of their job, or claim the same number in it."""
    cell = evidence.cell
    for joins in _jobs(cell):
        sizes = alike(joins, lambda join: join.size)
        if outsiders := _outsiders(joins):
            yield _fault(cell, joins, _at_fault_for(outsiders), "formed_size", is_final=True)
        elif len(sizes) > 1:
            yield _fault(cell, joins, _with_wrong_size(joins, sizes), "num_processes", is_final=True)
        elif doubles := _doubles(joins):
            # One address, such as localhost, may lead to a job on each host. Those would all join.
            is_over = any(seen.death or seen.returned for seen in only(cell.ranks, joins).values())
            yield _fault(cell, joins, doubles, "process_id", is_final=is_over)


def _outsiders(joins: Mapping[int, Join]) -> dict[int, Join]:
    return {rank: join for rank, join in joins.items() if join.formed_size}


def _at_fault_for(outsiders: Mapping[int, Join]) -> tuple[int, ...]:
    """The ranks to blame where a job formed without some. That is a matter of timing, and no fault in itself."""
    join = first_value(outsiders)
    if join.size == join.formed_size:
        return tuple(outsiders)
    if join.launcher is None:
        return ()
    if join.size == join.launcher.size:  # then it is process 0 that has the size wrong
        return (0,)
    return tuple(outsiders)


def _with_wrong_size(joins: Mapping[int, Join], sizes: list[list[int]]) -> tuple[int, ...]:
    """The ranks that contradict the launcher, which knows how many it started. Failing that, the minority."""
    wrong = tuple(rank for rank, join in joins.items() if join.launcher and join.launcher.size != join.size)
    if 0 < len(wrong) < len(joins):
        return wrong
    return minority(sizes)


def _doubles(joins: Mapping[int, Join]) -> tuple[int, ...]:
    """The ranks that claim another number than their own, which some other rank claims too."""
    if all(join.state == "done" for join in joins.values()):
        return ()
    doubles = []
    for ranks, join in variants(joins, lambda join: join.rank):
        if len(ranks) > 1:
            doubles += [rank for rank in ranks if rank != join.rank]
    return tuple(sorted(doubles))


def other_coordinators(evidence: Evidence) -> Iterator[StartupFault]:
    """Ranks that pass different addresses. Those may lead to one coordinator, so all must have come and still wait."""
    cell = evidence.cell
    for joins in _jobs(cell):
        addresses = alike(joins, lambda join: join.coordinator)
        if len(addresses) == 1 or joins.keys().isdisjoint(_waiting(cell)) or _missing(cell, joins):
            continue
        culprits = minority(addresses)
        if not culprits:
            hosted = _hosted_addresses(joins)[:1]
            culprits = tuple(rank for rank, join in joins.items() if join.coordinator not in hosted)
        yield _fault(cell, joins, culprits, "coordinator_address")


def explain_arguments(evidence: Evidence, fault: StartupFault) -> Explanation:
    joins = fault.joins
    if fault.argument == "formed_size":
        outsiders = _outsiders(joins)
        size = first_value(outsiders).formed_size
        summary = f"process 0 formed a job of {size}, and {subject(outsiders, 'is', 'are')} left outside"
        sides = _sides(joins, lambda join: f"initialize(num_processes={join.size}, process_id={join.rank})")
        advice = "Give all processes the same num_processes, the number that is launched, and each its own process_id."
    elif fault.argument == "process_id":
        claimed = {joins[rank].rank for rank in fault.culprits}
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
    details = _last_words(evidence.cell)
    if not fault.culprits:
        details.append(TIE)
    return Explanation(summary, sides, details, advice)


# Processes that do not come


def _waiting(cell: Cell) -> dict[int, Join]:
    """The ranks inside a start-up call. Where there are two, the one that more ranks are in."""
    inside = {rank: cell.ranks[rank].joins[stay.call] for rank, stay in meetings(cell, at_exit=False).items()}
    ranks = max(alike(inside, lambda join: join.call), key=len, default=[])
    return only(inside, ranks)


def _missing(cell: Cell, joins: Mapping[int, Join]) -> set[int]:
    """The numbers of the processes that are awaited, and that no process has claimed."""
    first = first_value(joins)
    if first.call != MPI_INIT:
        claims = {join.rank for join in _joins(cell, JAX_INIT).values()}
        return set(range(min(first.size or 0, MAX_RANKS))) - claims
    if first.launcher is None:
        return set()
    return set(range(first.launcher.size)) - _joins(cell, MPI_INIT).keys()


def _elsewhere(cell: Cell, joins: Mapping[int, Join]) -> dict[int, RankCell]:
    """The traced processes that have yet to make the call, if any is awaited."""
    if not _missing(cell, joins):
        return {}
    return without(cell.ranks, _joins(cell, first_value(joins).call))


def absent_processes(evidence: Evidence) -> Iterator[StartupFault]:
    """Awaited processes that have ended or gone on without the call, or of which there is no trace."""
    cell = evidence.cell
    joins = _waiting(cell)
    if not joins:
        return
    missing, elsewhere = _missing(cell, joins), _elsewhere(cell, joins)
    if ended := tuple(rank for rank, seen in elsewhere.items() if _will_not_join(seen, joins)):
        too_few_are_left = sum(not seen.ended for seen in elsewhere.values()) < len(missing)
        yield _fault(cell, joins, ended, is_final=too_few_are_left)
    elif len(missing) > len(elsewhere):
        yield _fault(cell, joins, tuple(sorted(missing - elsewhere.keys())))


def _will_not_join(seen: RankCell, joins: Mapping[int, Join]) -> bool:
    if seen.error:
        return False
    return seen.ended or (first_value(joins).call == JAX_INIT and _runs_alone(seen))


def _runs_alone(seen: RankCell) -> bool:
    """Whether it has started JAX's backend by itself, after which `initialize` only raises."""
    return seen.backend is not None and seen.backend.alone is not None and not seen.death


def late_processes(evidence: Evidence) -> Iterator[StartupFault]:
    """Awaited processes that are still in the code above the call."""
    cell = evidence.cell
    joins = _waiting(cell)
    if not joins:
        return
    if late := tuple(rank for rank, seen in _elsewhere(cell, joins).items() if not (seen.ended or seen.death)):
        fault = _fault(cell, joins, late)
        if line := current_line(cell.ranks[late[0]]):
            fault.site = line
        yield fault


def unconnected_processes(evidence: Evidence) -> Iterator[StartupFault]:
    """All processes have made the call, and it still does not end."""
    joins = _waiting(evidence.cell)
    if joins and not _missing(evidence.cell, joins):
        yield _fault(evidence.cell, joins, ())


def _describe(join: Join) -> str:
    if join.call == JAX_INIT and join.size:
        return f"initialize({join.coordinator!r}, num_processes={join.size})"
    return join.call


def _waits_in(joins: Mapping[int, Join]) -> str:
    return f"{subject(joins, 'waits', 'wait')} in {first_value(joins).call}"


def explain_absent(evidence: Evidence, fault: StartupFault) -> Explanation:
    cell, first = evidence.cell, first_value(fault.joins)
    culprit, launcher = cell.ranks.get(fault.culprits[0]), first.launcher
    details = []
    if culprit and first.call not in culprit.joins:
        state = "ended without it" if culprit.ended else "started JAX without it"
        advice = "Every process must make this call. Look for a branch or an exit above it."
    elif launcher and first.size and launcher.size < first.size:
        state = "not started"
        advice = f"Start {first.size} processes, or pass num_processes={launcher.size}."
        details.append(f"num_processes is {first.size}, and the launcher started {launcher.size}.")
    else:
        state = "no trace"
        advice = "Check that all processes start, each with its own id, and under allranks record."
        details.append("It may not have started, may be stuck before the call, or may not see the trace's folder.")
    summary = f"{subject(fault.culprits, 'never joins', 'never join')} the job, while {_waits_in(fault.joins)}"
    sides = [*_sides(fault.joins, _describe), Side(fault.culprits, state)]
    return Explanation(summary, sides, [*details, *_last_words(cell)], advice)


def explain_late(evidence: Evidence, fault: StartupFault) -> Explanation:
    ranks = evidence.cell.ranks
    sides = sides_doing({rank: Doing("in host code", frame=current_line(ranks[rank])) for rank in fault.culprits})
    return Explanation(
        f"{subject(fault.culprits, 'stays', 'stay')} in host code while {_waits_in(fault.joins)}",
        [*sides, *_sides(fault.joins, _describe)],
        advice="Its stack shows what holds it. If it is only slow, make the call first of all, or raise --timeout.",
    )


def explain_unconnected(evidence: Evidence, fault: StartupFault) -> Explanation:
    joins, first = fault.joins, first_value(fault.joins)
    details = ["Ruled out: all processes made the call, and their arguments agree."]
    if first.call == MPI_INIT:
        advice = "Look below the program: at MPI's choice of network, a firewall, and the launcher's protocol."
    elif first.size is None or not first.coordinator:
        details = []
        advice = "JAX is still detecting the cluster. Pass coordinator_address, num_processes and process_id."
    elif first.is_on_loopback and differ(join.host for join in joins.values()):
        advice = f"The ranks are on several hosts, and {first.coordinator} is each one's own. Name that of process 0."
    else:
        advice = (
            f"Check that {first.coordinator} is the host of process 0, that coordinator_bind_address has the same "
            "port, that no firewall blocks it, and that no http_proxy or https_proxy is set."
        )
    summary = _waits_in(joins)
    if len(joins) > 1:
        summary += ", and cannot connect"
    return Explanation(summary, _sides(joins, _describe), [*details, *_last_words(evidence.cell)], advice)
