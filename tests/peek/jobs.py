"""Plain JAX and MPI jobs, started without allranks."""

import contextlib
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from allranks.agent.stacks import dump
from allranks.readers.stacks.discovery import Tree
from tests.ranks import eventually, free_address
from tests.recording.jobs import kill

IMPORTS = """\
import concurrent.futures, ctypes, itertools, multiprocessing, os, queue, signal, subprocess, sys, threading, time
import numpy as np
ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1), 0, 0, 0)  # PR_SET_PTRACER_ANY, for hosts with Yama
def ready():
    open(f"ready-{rank}", "w").close()
def work(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        sum(range(1000))
"""
JAX_IMPORTS = """\
import jax, jax.numpy as jnp
from jax._src.lib import _jax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
make = _jax.make_gloo_tcp_collectives
_jax.make_gloo_tcp_collectives = lambda *args, **kwargs: make(*args, **{**kwargs, "hostname": "127.0.0.1"})
address, size, rank = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
def initialize(size):
    options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
    jax.distributed.initialize(address, size, rank, **options)
"""
JAX = """\
initialize(size)
mesh = Mesh(np.array(jax.devices()), "rows")
rows = NamedSharding(mesh, P("rows"))
x = jax.make_array_from_process_local_data(rows, np.full(jax.local_device_count(), rank + 1.0))
total, peak = jax.jit(lambda x: x.sum()), jax.jit(lambda x: x.max())
float(total(x)), float(peak(x))
"""
MPI = """\
from mpi4py import MPI
comm = MPI.COMM_WORLD
rank, size = comm.rank, comm.size
a, b = np.ones(4), np.ones(4)
"""
MPI4JAX = """\
import jax, jax.numpy as jnp, mpi4jax
x = jnp.ones((200, 200))
step = jax.jit(lambda x: mpi4jax.allreduce(x @ x / 200, op=MPI.MAX))
step(x).block_until_ready()
"""
PRELUDES = {
    "start": IMPORTS + JAX_IMPORTS,
    "jax": IMPORTS + JAX_IMPORTS + JAX,
    "mpi": IMPORTS + MPI,
    "mpi4jax": IMPORTS + MPI + MPI4JAX,
}
MPIEXEC = [str(Path(sys.executable).with_name("mpiexec")), "-iface", "lo"]


def write(folder, runtime, body):
    """A body that needs time to get to its place calls `ready()` itself."""
    body = textwrap.dedent(body).lstrip("\n")
    source = PRELUDES[runtime] + ("" if "ready()" in body.split("\n") else "ready()\n") + body
    (folder / "job.py").write_text(source)
    return source


def commands(runtime, size):
    if runtime.startswith("mpi"):
        return [[*MPIEXEC, "-n", str(size), sys.executable, "job.py"]]
    address = free_address()
    return [[sys.executable, "job.py", address, str(size), str(rank)] for rank in range(size)]


@contextlib.contextmanager
def running(folder, commands, size, **variables):
    """Yields the PIDs of the commands, when all ranks are ready."""
    env = {**os.environ, "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1", "FI_TCP_IFACE": "lo", **variables}
    jobs = [subprocess.Popen(command, cwd=folder, env=env, stdin=subprocess.DEVNULL) for command in commands]
    try:
        eventually(lambda: len(list(folder.glob("ready-*"))) == size)
        yield [job.pid for job in jobs]
    finally:
        kill(jobs)


def wait_until_still(pids):
    """Wait until the main thread of each rank is at one line of the job for a while, as someone would who peeks."""
    ranks = Tree().named_ranks(pids)

    def is_still():
        before = [_lines(rank.pid) for rank in ranks]
        time.sleep(0.4)
        return before == [_lines(rank.pid) for rank in ranks]

    eventually(is_still)


def _lines(pid):
    try:
        threads = dump(pid, "--nonblocking", seconds=20)
    except (OSError, ValueError, subprocess.SubprocessError):  # its interpreter has gone, or its stack changed
        return None
    frames = [frame for thread in threads if thread["os_thread_id"] == pid for frame in thread["frames"]]
    return [frame["line"] for frame in frames if frame["filename"].endswith("job.py")]
