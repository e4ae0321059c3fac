"""Start the healthy programs as their users would, and read their output."""

import json
import re
import shutil
from pathlib import Path

from tests.ranks import free_address
from tests.recording.jobs import launched, log_of, mpiexec

PROGRAMS = sorted(Path(__file__).with_name("programs").glob("*.py"))
SECONDS = 200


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
        return statuses, log_of(folder)

    def on_each_rank(self, *command):
        if self.runtime == "mpi":
            return [[*mpiexec(self.size), *command]]
        address = free_address()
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
    return [note for note in notes if "held the job up" not in note]
