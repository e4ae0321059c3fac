"""What a process can know of the others before it has met them: the variables of its launcher."""

from __future__ import annotations

import contextlib
import itertools
import os
import socket
import sys
import time

from allranks.runtimes.launchers import LAUNCH_IDS, LAUNCHERS, PALS, PMI, PMIX, SLURM_LAUNCH, SRUN
from allranks.trace.entries import Launcher
from allranks.trace.records import digest


def find_launcher() -> Launcher | None:
    """Return the launcher that started this process as one of several."""
    for variables in LAUNCHERS:
        with contextlib.suppress(KeyError, ValueError):
            rank, size = int(os.environ[variables.rank]), int(os.environ[variables.size])
            is_mpi = variables != SRUN or PMIX.rank in os.environ
            if size <= 1 or not 0 <= rank < size:
                return None
            return Launcher(variables.launcher, rank, size, is_mpi)
    return None


def launch_id() -> str:
    """Return a short name that processes share if they were started together. Later jobs may get it too."""
    return f"{digest(_launch()):016x}"[-10:]


def new_run_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"


def _launch() -> list[str | None]:
    """Return what names this launch for the innermost launcher. An outer one's variables may differ by host."""
    if PMI.rank in os.environ and (mpiexec := _mpich_launch()):
        return mpiexec
    if find_launcher() or PMIX.rank in os.environ or PALS.rank in os.environ:
        for names in LAUNCH_IDS:
            if names[0] in os.environ:
                return [os.environ.get(name) for name in names]
        return []
    # Without a launcher, only the program tells this job from another with the same --out.
    return [os.path.basename(sys.argv[0]), *(os.environ.get(name) for name in SLURM_LAUNCH)]


def _mpich_launch() -> list[str | None]:
    """Return the port of MPICH's mpiexec and the number of its world, from its proxy's arguments. It sets no id."""
    import psutil

    with contextlib.suppress(psutil.Error):
        for parent in psutil.Process().parents():
            words = parent.cmdline()
            options = dict(itertools.pairwise(words))
            if "--control-port" in options:
                return [options["--control-port"], options.get("--pgid")]
            if words and words[0].endswith("mpiexec.gforker"):  # it starts all ranks itself
                return [socket.gethostname(), str(parent.pid)]
    return []
