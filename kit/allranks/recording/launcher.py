"""What a process can know of the others before it has met them: the variables of its launcher."""

from __future__ import annotations

import contextlib
import os
import sys
import time

from allranks.rank_variables import LAUNCHERS, PMI, PMIX, SRUN
from allranks.trace.entries import Launcher
from allranks.trace.records import digest

_LAUNCH_VARIABLES = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT", "PMIX_NAMESPACE")


def find_launcher() -> Launcher | None:
    """Return the launcher that started this process as one of several."""
    for variables in LAUNCHERS:
        with contextlib.suppress(KeyError, ValueError):
            rank, size = int(os.environ[variables.rank]), int(os.environ[variables.size])
            is_mpi = variables != SRUN or PMIX.rank in os.environ
            return Launcher(variables.launcher, rank, size, is_mpi) if 0 <= rank < size and size > 1 else None
    return None


def launch_id() -> str:
    """A short name that processes share if they were started together. Jobs that follow each other may share it too."""
    variables = [os.environ.get(name) for name in _LAUNCH_VARIABLES]
    # Without a launcher, only the program tells this job from another with the same --out.
    program = "" if find_launcher() else os.path.basename(sys.argv[0])
    return f"{digest(variables, _hydra_port(), program):016x}"[-8:]


def new_run_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"


def _hydra_port() -> str:
    """MPICH's and Intel's mpiexec set no id, but each host's proxy is told the port of the one mpiexec."""
    if PMI.rank not in os.environ:
        return ""
    import psutil

    with contextlib.suppress(psutil.Error):
        for parent in psutil.Process().parents():
            words = parent.cmdline()
            if "--control-port" in words[:-1]:
                return str(words[words.index("--control-port") + 1])
    return ""
