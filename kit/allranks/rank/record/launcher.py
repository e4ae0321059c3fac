"""What a process can know of the others before it has met them: the variables of its launcher."""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import os
import socket
import sys
import time

from allranks.runtimes.launchers import (
    CONVENTIONS,
    INDEXED_JOB,
    LAUNCH_IDS,
    LAUNCHERS,
    OPEN_MPI,
    PALS,
    PMI,
    PMIX,
    POD_IDS,
    RAY_WORKER,
    SLURM_LAUNCH,
    SRUN,
    TPU_POD,
    RankVariables,
    numbers_in,
)
from allranks.trace.entries.startup import JAX_INIT, Join, Launcher
from allranks.trace.records import digest


def is_pool_worker() -> bool:
    """Whether Ray or multiprocessing keeps this process for whatever work may come. Most never join a job."""
    if sys.argv and sys.argv[0].endswith(f"/workers/{RAY_WORKER}"):
        return True
    return multiprocessing.current_process().name != "MainProcess"


def find_launcher() -> Launcher | None:
    """Return the launcher that started this process as one of several."""
    if is_pool_worker():  # it has inherited the variables, as have all its siblings
        return None
    numbers = numbers_in(os.environ)
    for variables in (*LAUNCHERS, *CONVENTIONS):
        if variables.rank not in numbers:
            continue
        rank, size = numbers[variables.rank], numbers.get(variables.size)
        if size is None and variables in (TPU_POD, INDEXED_JOB):
            return Launcher(variables.launcher, rank, 0, is_exact=False)
        if size is None:  # a name such as RANK may mean anything by itself
            continue
        if size == 1 or rank >= size:
            return None
        return Launcher(variables.launcher, rank, size, _offers_mpi(variables), is_exact=variables in LAUNCHERS)
    return None


def _offers_mpi(variables: RankVariables) -> bool:
    if variables == SRUN:
        return PMIX.rank in os.environ
    return variables in (OPEN_MPI, PMI)


def launcher_of(join: Join, launcher: Launcher | None) -> Launcher | None:
    """Return the launcher, unless it may have counted other things than the processes that this call joins."""
    if launcher is None or launcher.is_exact:
        return launcher
    if join.call != JAX_INIT:  # MPI needs a launcher of its own
        return None
    if join.size is None or join.size == launcher.size:
        return launcher
    if launcher.size == 0 or join.size % launcher.size == 0:  # each pod may hold several
        return None
    if join.size < launcher.size:  # WORLD_SIZE may count GPUs, or processes that have other work
        return None
    return launcher


def launch_id() -> str:
    """Return a short name that processes share if they were started together. Later jobs may get it too."""
    return f"{digest(_launch()):016x}"[-10:]


def new_run_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"


def _launch() -> list[str | None]:
    """Return what names this launch for the innermost launcher. An outer one's variables may differ by host."""
    if PMI.rank in os.environ and (mpiexec := _mpich_launch()):
        return mpiexec
    launcher = find_launcher()
    if (launcher and launcher.is_exact) or PMIX.rank in os.environ or PALS.rank in os.environ:
        for names in LAUNCH_IDS:
            if names[0] in os.environ:
                return [os.environ.get(name) for name in names]
        return []
    # Without a launcher, little but the program tells this job from another with the same --out.
    pods = [os.environ[name] for name in POD_IDS if name in os.environ]
    return [os.path.basename(sys.argv[0]), *pods[:1], *(os.environ.get(name) for name in SLURM_LAUNCH)]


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
