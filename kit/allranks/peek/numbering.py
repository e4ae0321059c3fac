"""Give the processes their ranks: from the launcher's variables, or else by their order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from allranks.errors import AllranksError
from allranks.peek.sightings import Doing, Process, Sighting, Stage
from allranks.trace.ranges import MAX_RANKS

# The variable for a rank, and that for the job's size. Slurm comes last, since other launchers run inside it.
_SIZE_VARIABLES = {
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "PMIX_RANK": "SLURM_STEP_NUM_TASKS",
    "PALS_RANKID": "PMI_SIZE",
    "JAX_PROCESS_ID": "JAX_NUM_PROCESSES",
    "RANK": "WORLD_SIZE",
    "SLURM_PROCID": "SLURM_STEP_NUM_TASKS",
}
_STEP = "SLURM_STEP_ID"
_ONE_PER_PROCESS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK")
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
    names = {_STEP, *_SIZE_VARIABLES, *_SIZE_VARIABLES.values()}
    values = {name: environment.get(name, "") for name in names}
    variables = {name: value for name, value in values.items() if value.isdecimal() and int(value) <= MAX_RANKS}
    if _STEP not in variables:  # a batch script and all that it starts are task 0
        variables.pop("SLURM_PROCID", None)
    return variables


def claims(process: Process) -> set[tuple[str, str]]:
    """The variables that give it a rank, with their values."""
    return {(name, value) for name, value in process.variables.items() if name in _SIZE_VARIABLES}


def number(sightings: Sequence[Sighting]) -> Job:
    stage = max(seen.process.stage for seen in sightings)
    surest = [seen.process for seen in sightings if seen.process.stage == stage]
    steps = {process.variables.get(_STEP) for process in surest}
    if len(steps) > 1:
        names = ", ".join(sorted(filter(None, steps)))
        raise AllranksError(f"The ranks belong to several Slurm steps ({names}). Choose one with --job JOB.STEP.")
    for name in _SIZE_VARIABLES:
        values = [process.variables.get(name) for process in surest]
        if None in values:
            continue
        if len(set(values)) == len(values):
            return _by_variable([seen for seen in sightings if seen.process.variables.get(_STEP) in steps], name)
        if name in _ONE_PER_PROCESS and not any(_STEP in process.variables for process in surest):
            raise AllranksError(
                f"Several processes have the same {name}, so they belong to several jobs. Give the PID of one launcher."
            )
    return _by_order(_without_bystanders(sightings, stage))


def _by_variable(sightings: Sequence[Sighting], name: str) -> Job:
    ranks: dict[int, Sighting] = {}
    # A wrapper script may start a monitor beside each rank, with the same variables.
    for seen in sorted(sightings, key=lambda seen: -seen.process.stage):
        if name in seen.process.variables:
            ranks.setdefault(int(seen.process.variables[name]), seen)
    declared = [seen.size or int(seen.process.variables.get(_SIZE_VARIABLES[name], 0)) for seen in ranks.values()]
    return Job(dict(sorted(ranks.items())), max(max(ranks) + 1, *declared))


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
    size = max(len(ordered), *(seen.size or 0 for seen in ordered))
    return Job(dict(enumerate(ordered)), size, numbering)
