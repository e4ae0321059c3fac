"""Start plain Python processes as the ranks of a script or of tests. Runs in the hub."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

import psutil

from allranks.cluster.start import mpiexec
from allranks.cluster.start.adapter import address_for, require_command
from allranks.cluster.start.options import Options
from allranks.protocol.channel import LOOPBACK
from allranks.protocol.engine import LINK_VARIABLE
from allranks.rank.pytest_session import main as tests_main
from allranks.rank.run import main as script_main
from allranks.rank.supervised.hash_seed import RANK_VARIABLE
from allranks.verbose import tolerate


class PlainCluster:
    """Stands in for `ParallelCluster`. Its ranks connect straight to the controlling process."""

    uses_ssh = False

    def __init__(self, options: Options, scratch: Path) -> None:
        self._options = options
        self._log = scratch / "ranks.log"  # for what they write before they have agents
        self._processes: list[subprocess.Popen[bytes]] = []
        self._mpiexec: psutil.Process | None = None
        self.bind = self.address = LOOPBACK
        if options.runtime == "mpi":
            require_command(mpiexec.command(), mpiexec.WHERE_TO_GET_IT)
            if mpiexec.leaves_this_host():
                self.bind = self.address = address_for(mpiexec.hosts())

    def start(self, port: int, key: str) -> None:
        """Start the ranks, which get their requests from this port."""
        options = self._options
        main = tests_main.__file__ if options.for_tests else script_main.__file__
        command = [sys.executable, main]
        variables = options.device_variables | {LINK_VARIABLE: f"{self.address} {port} {key}"}
        if options.runtime == "mpi":
            variables |= mpiexec.environment(options.n, on_loopback=self.bind == LOOPBACK)
            pid = self._spawn([*mpiexec.command(), "-n", str(options.n), *command], variables)
            self._mpiexec = psutil.Process(pid)
        else:
            for rank in range(options.n):
                self._spawn(command, variables | {RANK_VARIABLE: str(rank)})

    def _spawn(self, command: list[str], variables: dict[str, str]) -> int:
        environment = os.environ | variables | self._options.env
        with self._log.open("ab") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, env=environment, start_new_session=True)
        self._processes.append(process)
        return process.pid

    def failure(self) -> str | None:
        """What the ranks wrote, if any of them has ended."""
        if all(process.poll() is None for process in self._processes):
            return None
        return self._log.read_text(errors="replace")

    def stop(self) -> None:
        """End what the hub should not just kill."""
        if self._mpiexec:
            with tolerate("stop mpiexec", psutil.Error):
                mpiexec.stop(self._mpiexec)
