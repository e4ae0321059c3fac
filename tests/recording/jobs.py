"""Start recorded jobs as a site's own launcher would."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil

import allranks
from tests.ranks import ALLRANKS, eventually, free_address

# One line, in the place of a case's header, so that its line numbers stay.
INITIALIZE = (
    "import jax, sys; jax.config.update('jax_cpu_collectives_implementation', 'gloo'); "
    "jax.distributed.initialize(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), "
    "coordinator_bind_address=sys.argv[1], cluster_detection_method='deactivate')"
)


def record(*flags, out="trace"):
    return [ALLRANKS, "record", "--out", out, *map(str, flags), "job.py"]


def mpiexec(size):
    return [str(Path(sys.executable).with_name("mpiexec")), "-iface", "lo", "-n", str(size)]


def recorded(folder, source, size, runtime="jax", devices=1, flags=()):
    """A job whose trace goes to folder/trace."""
    (folder / "job.py").write_text(INITIALIZE + source if runtime == "jax" else source)
    if runtime == "mpi":
        return launched(folder, [mpiexec(size) + record(*flags)], devices)
    address = free_address()
    return launched(folder, [[*record(*flags), address, str(size), str(rank)] for rank in range(size)], devices)


@contextlib.contextmanager
def launched(folder, commands, devices=1):
    """Yields the processes. All their output goes to folder/log."""
    env = {**os.environ, "JAX_NUM_CPU_DEVICES": str(devices), "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1", "FI_TCP_IFACE": "lo"}
    with open(folder / "log", "ab") as log:
        jobs = [
            subprocess.Popen(c, cwd=folder, env=env, stdout=log, stderr=log, stdin=subprocess.DEVNULL) for c in commands
        ]
    try:
        yield jobs
    finally:
        kill(jobs)
        eventually(lambda: has_ended(folder))


def log_of(folder):
    return (folder / "log").read_text()


def has_ended(folder):
    """Agents outlive their ranks by a moment, in which they write the end of the trace."""
    return all(process.info["cwd"] != str(folder) for process in psutil.process_iter(["cwd"]))


def processes(folder, word):
    """Those of the job in this folder whose command has the word."""
    found = psutil.process_iter(["cwd", "cmdline"])
    return [each for each in found if each.info["cwd"] == str(folder) and word in " ".join(each.info["cmdline"] or ())]


def kill(jobs):
    family = [psutil.Process(job.pid) for job in jobs if job.poll() is None]
    for process in [*family, *(child for parent in family for child in parent.children(recursive=True))]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    for job in jobs:
        job.wait()


def report_so_far(folder):
    with contextlib.suppress(allranks.AllranksError):
        return allranks.load(folder / "trace")
