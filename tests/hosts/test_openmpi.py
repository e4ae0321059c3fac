"""`--runtime mpi` and `record` on Debian's Open MPI. It refuses root, so all runs as nobody, on loopback alone."""

import contextlib
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import allranks
from tests.hosts.host import HOME, Host, require
from tests.hosts.notebook import until

pytestmark = pytest.mark.hosts

VENV = "/var/cache/allranks-tests/openmpi"
PYTHON = f"{VENV}/bin/python"
AS_NOBODY = [
    *("setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"),
    *("env", "PATH=/usr/bin:/bin", "PYTHONPATH=/run/kit"),
]
PRELUDE = "import numpy as np\nfrom mpi4py import MPI\ncomm = MPI.COMM_WORLD\nrank = comm.rank\n"
HEALTHY = """%%allranks --out report
total = np.zeros(1)
comm.Allreduce(np.full(1, rank + 1.0), total)
ring = comm.sendrecv(rank, (rank + 1) % 3, source=(rank - 1) % 3)
assert (total[0], ring, comm.allgather(rank)) == (6, (rank - 1) % 3, [0, 1, 2])
"""
FAULTS = {
    "a size that differs": (
        "data = np.ones(5 if rank == 2 else 4)\ncomm.Allreduce(data, np.empty_like(data))",
        ("mismatch", [2], 3),
    ),
    "a missing collective": ("if rank != 1:\n    comm.Barrier()", ("absent", [1], 3)),
    "a circle of receives": (
        "comm.recv(source=(rank - 1) % 3)\ncomm.send(rank, (rank + 1) % 3)",
        ("cycle", [], 2),
    ),
}


@contextlib.contextmanager
def make_laptop():
    require("mpicc.openmpi", "mpiexec.openmpi", "setpriv", "/usr/bin/python3")
    subprocess.run([Path(__file__).with_name("openmpi_env.sh"), VENV], check=True)
    with Host("laptop") as host:
        shutil.copytree(Path(allranks.__file__).parent, host.path("/run/kit/allranks"))
        host.run("chown", "-R", "nobody", HOME, "/run/kit")
        yield host


@pytest.fixture(scope="module")
def laptop():
    with make_laptop() as host:
        yield host
        until(lambda: not host.pythons())
        assert host.litter() == []


@pytest.fixture(scope="module")
def notebook(laptop):
    with laptop.notebook(*AS_NOBODY, PYTHON) as notebook:
        notebook.run("%ranks start 3 --runtime mpi")
        notebook.run(f"%%allranks\n{PRELUDE}")
        yield notebook


def test_record_under_mpirun_logs_one_verdict_and_aborts_the_job(laptop):
    laptop.path("job.py").write_text(PRELUDE + FAULTS["a circle of receives"][0])
    job = f"mpirun --oversubscribe -n 3 {PYTHON} -m allranks record --out trace --timeout 1 --abort job.py 2>&1"
    log = laptop.run(*AS_NOBODY, "sh", "-c", job, status=128 + signal.SIGTERM)
    assert log.count("allranks: ranks 0-2 wait for each other in a circle") == 1
    report = json.loads(laptop.run("allranks", "report", "trace", "--json", "-", status=1))
    assert (report["cause"], report["site"]["line"]) == ("cycle", 5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("ending", ["pass", "os.kill(int(sys.argv[1]), signal.SIGKILL); signal.pause()"])
def test_run_leaves_nothing_behind_even_if_it_is_killed(laptop, ending):
    script = f"{PRELUDE}import os, signal, sys\nif rank == 0: {ending}\nelse: comm.Barrier()"
    laptop.path("ends.py").write_text(script)
    command = f"sh -c 'exec {PYTHON} -m allranks run --runtime mpi -n 3 ends.py -- $$'; echo status $?"
    output = laptop.run(*AS_NOBODY, "sh", "-c", command)
    assert ("(absent," if ending == "pass" else "status 137") in output
    until(lambda: not laptop.pythons())
    assert laptop.litter() == []


def test_record_stays_on_open_mpi_and_traces_it_when_mpicc_is_that_of_mpich(laptop):
    shutil.copytree(Path(sys.prefix, "include"), laptop.path("/run/mpich/include"))
    for name in ("bin/mpicc", "lib/libmpi.so", "lib/libmpi.so.12"):
        laptop.path(f"/run/mpich/{name}").parent.mkdir(exist_ok=True)
        shutil.copy(Path(sys.prefix, name), laptop.path(f"/run/mpich/{name}"))
    laptop.path("other.py").write_text(f"{PRELUDE}comm.Allreduce(np.ones(1), np.ones(1))\nprint(MPI.get_vendor())")
    variables = "PATH=/run/mpich/bin:$PATH MPICC='mpicc -O1'"
    job = f"{variables} mpirun --oversubscribe -n 2 {PYTHON} -m allranks record --out other other.py 2>&1"
    assert laptop.run(*AS_NOBODY, "sh", "-c", job).count("Open MPI") == 2
    assert "2 ranks, 1 collective" in laptop.run("allranks", "report", "other")


def test_the_shim_sees_a_healthy_program_on_open_mpi(notebook):
    assert "Open MPI" in notebook.run("%%allranks\nprint(MPI.get_vendor())").output
    healthy = notebook.run(HEALTHY)
    assert healthy.verdict == ("none", [], None)
    assert "2 collectives" in healthy.report["summary"]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_gets_its_verdict_and_the_next_cell_works(notebook, fault):
    source, verdict = FAULTS[fault]
    assert notebook.attempt(f"%%allranks --timeout 30 --out report\n{source}").verdict == verdict
    assert notebook.run(HEALTHY).verdict == ("none", [], None)


def test_mpi4jax_is_guarded_inside_jit(notebook):
    cell = """%%allranks --timeout 60 --out report
import jax, mpi4jax
op = {}
total = jax.jit(lambda x: mpi4jax.allreduce(x, op=op))(np.float32(rank + 1))
print("total", total)
"""
    assert notebook.attempt(cell.format("MPI.MAX if rank == 2 else MPI.SUM")).verdict == ("mismatch", [2], 4)
    assert "[ranks 0-2] total 6.0" in notebook.run(cell.format("MPI.SUM")).output


def test_engines_that_mpirun_started_can_be_attached_to_again_after_a_notebook_died():
    with make_laptop() as host:
        host.serve(*AS_NOBODY, PYTHON, "-m", "ipyparallel.controller", "--ping=200")
        host.serve(*AS_NOBODY, "mpirun", "--oversubscribe", "-n", "3", PYTHON, "-m", "allranks.engine")
        until(host.path(".ipython/profile_default/security/ipcontroller-client.json").exists)
        source, verdict = FAULTS["a size that differs"]
        for _ in range(2):
            with host.notebook(*AS_NOBODY, PYTHON) as notebook:
                notebook.run("import ipyparallel\nipyparallel.Client().wait_for_engines(3, interactive=False)")
                notebook.run("%ranks attach --runtime mpi")
                notebook.run(f"%%allranks\n{PRELUDE}")
                faulty = notebook.attempt(f"%%allranks --out report\n{source}")
                assert faulty.verdict == verdict
                assert "Allreduce f64[5]" in faulty.output
                notebook.run(HEALTHY)
                notebook.kill()
            until(lambda: not any("allranks.agent" in command for command in host.pythons()))
