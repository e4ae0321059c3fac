"""Watch the ranks on all nodes of a Slurm job, from a step of our own that runs beside them."""

from __future__ import annotations

import base64
import contextlib
import os
import re
import socket
import subprocess
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator

import msgspec
import psutil

from allranks.errors import AllranksError
from allranks.readers.stacks.discovery import Tree
from allranks.readers.stacks.reader import JobEndedError, as_cell
from allranks.readers.stacks.watching import watch
from allranks.runtimes.launchers import SLURM_JOB, SLURM_STEP
from allranks.trace.cell import Cell
from allranks.trace.sightings import Sighting
from allranks.verbose import tolerate

_PATIENCE = 60  # seconds, beyond the watch itself
_MARK = "allranks-peek"
_LINE_LENGTH = 500  # srun mixes the longer lines of different nodes
_BY_HAND = "Otherwise log in to a node and run `allranks peek PID` there."


class NodeAnswer(msgspec.Struct):
    sightings: list[Sighting] = []
    error: str = ""


def step_of_srun(pids: Iterable[int]) -> str | None:
    """Return the step that an srun among these processes runs. Its tasks descend from Slurm's daemons."""
    sruns = set()
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            if psutil.Process(pid).name() == "srun":
                sruns.add(pid)
    if not sruns:
        return None
    here = socket.gethostname().partition(".")[0]
    listed = re.findall(
        r"^StepId=(\S+) .* SrunHost:Pid=([^.:\s]+)\S*:(\d+)", _ask("scontrol", "-o", "show", "step"), re.M
    )
    steps = []
    for step, host, srun in listed:
        if host == here and int(srun) in sruns:
            steps.append(step)
    if len(steps) > 1:
        raise AllranksError(f"Several Slurm steps run under that process: {', '.join(steps)}. Choose one with --job.")
    if not steps:
        raise AllranksError(f"srun, process {min(sruns)}, runs no step. See in `squeue` whether it waits for nodes.")
    return str(steps[0])


def watch_job(name: str, seconds: float) -> Cell:
    """Watch all nodes of a job for `seconds`. `name` is the job as squeue shows it, with or without a step."""
    match = re.fullmatch(r"([0-9]+(?:[_+][0-9]+)?)(?:\.([0-9]+))?", name)
    if not match:
        raise AllranksError(f"{name!r} is not a Slurm job. Give its id as `squeue` shows it, such as 123 or 123_4.")
    job, nodes = _running_job(match[1])
    output, complaint = _run_on_nodes(job, len(nodes), [job, match[2] or "", str(seconds)], seconds + _PATIENCE)
    answers = dict(_answers(output))
    silence = "It did not answer"
    if complaint:
        silence += f" ({complaint})"
    silence += f". It must be up, and see {sys.executable}."
    failed = defaultdict(list)
    for node in nodes:
        if error := answers.get(node, NodeAnswer(error=silence)).error:
            failed[error].append(node)
    gaps = [f"Nothing was seen on {', '.join(some)}. {error}" for error, some in failed.items()]
    sightings = []
    for reply in answers.values():
        sightings += reply.sightings
    if gaps and not sightings:
        raise AllranksError(f"{gaps[0]} {_BY_HAND}")
    if not sightings:
        raise JobEndedError(f"No Python program runs in Slurm job {name} now.")
    return as_cell(f"Slurm job {name}", sightings, gaps=gaps, all_hosts=True)


def _running_job(name: str) -> tuple[str, list[str]]:
    """Return the id that the job's processes know it by, which differs for the task of an array, and its nodes."""
    try:
        listing = _ask("squeue", "--noheader", f"--jobs={name}", "--format=%A %T %i %N")
    except AllranksError as error:
        if "Invalid job id" not in str(error):
            raise
        listing = ""
    rows = [row.split() for row in listing.splitlines()]
    if exact := [row for row in rows if row[2] == name]:
        rows = exact
    if not rows:
        raise JobEndedError(f"Slurm has no job {name}. If it has ended, try `allranks report slurm-{name}.out`.")
    if len(rows) > 1:
        raise AllranksError(f"Slurm job {name} has several parts. Choose one, such as --job {rows[-1][2]}.")
    job, state, _, *nodes = rows[0]
    if state != "RUNNING":
        raise JobEndedError(f"Slurm job {name} is {state.lower()}. Only a job that runs has stacks to read.")
    return job, _ask("scontrol", "show", "hostnames", *nodes).split()


def _ask(*command: str) -> str:
    try:
        result = subprocess.run(command, env=_environment(), capture_output=True, text=True, timeout=_PATIENCE)
    except FileNotFoundError:
        raise AllranksError(f"{command[0]} is not on PATH. Run this where Slurm's commands work.") from None
    except subprocess.TimeoutExpired:
        raise AllranksError(f"{command[0]} does not answer. Try again later. {_BY_HAND}") from None
    if result.returncode:
        raise AllranksError(f"{command[0]} failed: {result.stderr.strip()}. {_BY_HAND}")
    return result.stdout


def _run_on_nodes(job: str, nodes: int, arguments: list[str], seconds: float) -> tuple[str, str]:
    """Run `answer` on each node. Return what the nodes wrote, even if some never finish, and the first complaint."""
    srun = ["srun", f"--jobid={job}", "--overlap", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"]
    srun += [
        "--job-name=allranks-peek",
        "--mpi=none",
        "--gres=none",
        "--export=ALL",
        "--kill-on-bad-exit=0",
        "--wait=0",
    ]
    command = [*srun, "--input=none", "--chdir=/", sys.executable, "-P", "-m", "allranks.readers.stacks", *arguments]
    with subprocess.Popen(command, env=_environment(), stdout=subprocess.PIPE, stderr=subprocess.PIPE) as step:
        try:
            output, errors = step.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            step.kill()  # its helper then ends the step
            output, errors = step.communicate()
        finally:
            step.kill()
    lines = errors.decode(errors="replace").splitlines()
    return output.decode(errors="replace"), next((line for line in lines if "error" in line.lower()), "")


def _environment() -> dict[str, str]:
    """Return ours without the variables that Slurm takes for options. In an allocation, those are that job's."""
    options = re.compile(r"(SLURM|SRUN|SQUEUE)_(?!CONF|JWT|CLUSTERS)")
    return {name: value for name, value in os.environ.items() if not options.match(name)}


def answer(job: str, step: str, seconds: float) -> None:
    """On a node: watch the job's ranks, and print what was seen."""
    try:
        reply = NodeAnswer(watch(Tree().ranks(list(_processes_of(job, step))), seconds))
    except AllranksError as error:
        reply = NodeAnswer(error=str(error))
    text = base64.b64encode(zlib.compress(msgspec.json.encode(reply))).decode()
    for start in range(0, len(text), _LINE_LENGTH):
        print(_MARK, os.environ["SLURMD_NODENAME"], text[start : start + _LINE_LENGTH], flush=True)


def _answers(output: str) -> Iterator[tuple[str, NodeAnswer]]:
    texts: dict[str, str] = defaultdict(str)
    for node, text in re.findall(rf"{_MARK} (\S+) (\S+)$", output, re.M):
        texts[node] += text
    for node, text in texts.items():
        with tolerate("read the answer of a node", ValueError, zlib.error, msgspec.DecodeError):
            yield node, msgspec.json.decode(zlib.decompress(base64.b64decode(text)), type=NodeAnswer)


def _processes_of(job: str, step: str) -> Iterator[int]:
    own_step = os.environ[SLURM_STEP]
    for process in psutil.process_iter(["environ"]):
        variables = process.info["environ"] or {}
        its_step = variables.get(SLURM_STEP)
        if variables.get(SLURM_JOB) != job or its_step == own_step:
            continue
        if step in ("", its_step):
            yield process.pid
