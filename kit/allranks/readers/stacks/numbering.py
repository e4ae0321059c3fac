"""Give the processes their ranks: from the launcher's variables, the ids that they give JAX, or else their order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from allranks.errors import AllranksError
from allranks.ranges import MAX_RANKS
from allranks.readers.stacks.sightings import Doing, Process, Sighting, Stage
from allranks.runtimes.launchers import CONVENTIONS, LAUNCHERS, OPEN_MPI, PMI, SLURM_STEP, TPU_POD, RankVariables

_VARIABLES = (*LAUNCHERS, *CONVENTIONS)
_MAX_LISTED = 16


@dataclass(frozen=True)
class Job:
    ranks: dict[int, Sighting]
    size: int
    numbering: str = ""  # how the ranks were numbered, if not by a launcher

    @property
    def unseen(self) -> set[int]:
        return set(range(self.size)) - self.ranks.keys()

    @property
    def seconds(self) -> float:
        return max(seen.seconds for seen in self.ranks.values())


def launcher_variables(environment: Mapping[str, str]) -> dict[str, str]:
    names = {SLURM_STEP, *(each.rank for each in _VARIABLES), *(each.size for each in _VARIABLES)}
    values = {name: environment.get(name, "") for name in names}
    if hosts := values[TPU_POD.size]:
        values[TPU_POD.size] = str(len(hosts.split(",")))
    return {name: value for name, value in values.items() if value.isdecimal() and int(value) <= MAX_RANKS}


def claims(process: Process) -> set[tuple[str, str]]:
    """The variables that give it a rank, with their values."""
    return {(each.rank, process.variables[each.rank]) for each in _VARIABLES if each.rank in process.variables}


def number(sightings: Sequence[Sighting]) -> Job:
    stage = max(seen.process.stage for seen in sightings)
    surest = [seen.process for seen in sightings if seen.process.stage == stage]
    steps = {process.variables.get(SLURM_STEP) for process in surest}
    named_steps = sorted(filter(None, steps))  # Open MPI starts the ranks of its own node outside any step
    if len(named_steps) > 1:
        names = ", ".join(named_steps)
        raise AllranksError(f"The ranks belong to several Slurm steps ({names}). Choose one with --job JOB.STEP.")
    for variables in _VARIABLES:
        values = [process.variables.get(variables.rank) for process in surest]
        if None in values:
            continue
        if len(set(values)) == len(values):
            return _by_variable(
                [seen for seen in sightings if seen.process.variables.get(SLURM_STEP) in steps], variables
            )
        if variables in (OPEN_MPI, PMI) and not any(SLURM_STEP in process.variables for process in surest):
            raise AllranksError(
                f"Several processes have the same {variables.rank}, so they belong to several jobs. Give the PID of "
                "one launcher."
            )
    candidates = _without_bystanders(sightings, stage)
    by_id = {seen.start.rank: seen for seen in candidates if seen.start}
    return _job(by_id) if len(by_id) == len(candidates) else _by_order(candidates)


def _job(ranks: Mapping[int, Sighting], launched: int = 0, numbering: str = "") -> Job:
    declared = [seen.start.size for seen in ranks.values() if seen.start]
    return Job(dict(sorted(ranks.items())), max(max(ranks) + 1, launched, *declared), numbering)


def _by_variable(sightings: Sequence[Sighting], variables: RankVariables) -> Job:
    ranks: dict[int, Sighting] = {}
    # A wrapper script may start a monitor beside each rank, with the same variables.
    for seen in sorted(sightings, key=lambda seen: -seen.process.stage):
        if variables.rank in seen.process.variables:
            ranks.setdefault(int(seen.process.variables[variables.rank]), seen)
    return _job(ranks, launched=max(int(seen.process.variables.get(variables.size, 0)) for seen in ranks.values()))


def _without_bystanders(sightings: Sequence[Sighting], stage: Stage) -> list[Sighting]:
    """A process that has not joined can be a rank only while the others still wait for all to join."""
    surest = [seen for seen in sightings if seen.process.stage == stage]
    starting = stage < Stage.JOINED or any(Doing.STARTING in seen.passed for seen in surest)
    programs = {seen.process.program for seen in surest}

    def is_rank(process: Process) -> bool:
        return process.stage == stage or process.given is not None or (starting and process.program in programs)

    return [seen for seen in sightings if is_rank(seen.process)]


def _by_order(sightings: Sequence[Sighting]) -> Job:
    if all(seen.process.given is not None for seen in sightings):
        how = "in the order of the PIDs given"
        ordered = sorted(sightings, key=lambda seen: seen.process.given or 0)
    else:
        how = "in the order in which they started"
        ordered = sorted(sightings, key=lambda seen: (seen.process.host, seen.process.started, seen.process.pid))
    processes = [seen.process for seen in ordered]
    several_hosts = len({process.host for process in processes}) > 1
    names = [f"{process.pid} on {process.host}" if several_hosts else str(process.pid) for process in processes]
    listed = ", ".join(f"rank {rank} is process {name}" for rank, name in enumerate(names[:_MAX_LISTED]))
    numbering = (
        f"No launcher's variable tells the processes apart, so they are numbered {how}, which need not be the "
        f"program's: {listed}{', and so on' if len(names) > _MAX_LISTED else ''}."
    )
    return _job(dict(enumerate(ordered)), numbering=numbering)
