"""Healthy programs after real codes, model-written without sight of the rules, stay silent under `run` and `record`."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

import allranks
from allranks.protocol.channel import LOOPBACK, free_port
from tests.ranks import ALLRANKS
from tests.recording.jobs import launched, mpiexec

pytestmark = pytest.mark.slow

PROGRAMS = sorted(Path(__file__).with_name("programs").glob("*.py"))
SAMPLE = ("jax_background_shard_writer",)
SECONDS = 200


def sampled():
    for path in PROGRAMS:
        yield pytest.param(path, id=path.stem, marks=[] if path.stem in SAMPLE else pytest.mark.exhaustive)


class Program:
    """One of the programs, and the ways to start its ranks."""

    def __init__(self, path, tmp_path):
        self._path, self._tmp_path = path, tmp_path
        header = json.loads(path.read_text().splitlines()[0].removeprefix("# case:"))
        self.runtime, self.size, self.devices = header["runtime"], header["ranks"], header.get("devices", 1)

    def launch(self, name, commands):
        """Run the commands side by side in a new folder. Return their exit statuses and all output."""
        folder = self._tmp_path / name
        folder.mkdir()
        shutil.copy(self._path, folder / "job.py")
        with launched(folder, commands, self.devices) as jobs:
            statuses = {job.wait(SECONDS) for job in jobs}
        return statuses, (folder / "log").read_text()

    def on_each_rank(self, *command):
        if self.runtime == "mpi":
            return [[*mpiexec(self.size), *command]]
        address = f"{LOOPBACK}:{free_port(LOOPBACK)}"
        return [[*self.with_variables(address, rank), *command] for rank in range(self.size)]

    def with_variables(self, address, rank):
        """The start of a rank's command. It names the devices too, so that JAX looks for no cluster."""
        variables = {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
        variables |= {"WORLD_SIZE": self.size, "RANK": rank, "JAX_LOCAL_DEVICE_IDS": 0}
        return ["env", *(f"{name}={value}" for name, value in variables.items())]


def answers(output):
    return sorted(re.findall(r"rank \d+ answer .*", output))


def unexpected(notes):
    """All notes but those on which rank is slower, which depends on the machine's load."""
    return [note for note in notes if not note.startswith("The others waited")]


@pytest.mark.parametrize("path", list(sampled()))
def test_a_healthy_program_gives_its_answer_and_no_alarm(path, tmp_path):
    program = Program(path, tmp_path)
    statuses, output = program.launch("plain", program.on_each_rank(sys.executable, "job.py"))
    expected = answers(output)
    assert (statuses, len(expected)) == ({0}, program.size), f"the program fails by itself:\n{output}"

    statuses, recorded = program.launch("record", program.on_each_rank(ALLRANKS, "record", "--out", "t", "job.py"))
    report = allranks.load(tmp_path / "record" / "t")
    found = {"record": (statuses, answers(recorded), report.cause, unexpected(report.notes))}

    command = [ALLRANKS, "run", "job.py", "-n", str(program.size), "--json", "verdict.json"]
    statuses, supervised = program.launch("run", [[*program.with_variables("unused:1", 0), *command]])
    verdict = json.loads((tmp_path / "run" / "verdict.json").read_text())
    found["run"] = (statuses, answers(supervised), verdict["cause"], unexpected(verdict["notes"]))

    assert found == dict.fromkeys(found, ({0}, expected, "none", [])), f"{recorded}\n{report}\n\n{supervised}"
