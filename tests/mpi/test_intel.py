"""`record` on Intel's own wheels, a large download. Each release has other functions of MPI 4."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import allranks
from tests.ranks import ALLRANKS

pytestmark = pytest.mark.exhaustive

UV = shutil.which("uv") or Path(__file__).parents[2] / ".tools/bin/uv"
# Intel's launcher listens on all interfaces, so it gets a network that has only loopback.
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
PRELUDE = """\
import numpy as np; from mpi4py import MPI
assert MPI.Get_library_version().startswith("Intel"); one, out = np.ones(4), np.zeros(4)
comm = MPI.COMM_WORLD; rank = comm.rank; left, right = (rank - 1) % 3, (rank + 1) % 3
"""
HEALTHY = """\
comm.Allreduce(one, out); assert out[0] == 3
comm.Ibcast(one).Wait()
comm.Allgatherv(one[:1], out[:3])
comm.Sendrecv(one * rank, right, recvbuf=out, source=left); assert out[0] == left
comm.Sendrecv_replace(out, left, source=right); assert out[0] == rank
request = comm.Irecv(out, left); comm.Send(one, right); request.Wait()
request = comm.Isend(one, right); comm.Recv(out, left); request.Wait()
"""
JOBS = {
    "healthy": (HEALTHY, ("none", [], None)),
    "mismatch": ("comm.Allreduce(one, out, MPI.MAX if rank == 2 else MPI.SUM)", ("mismatch", [2], 4)),
    "absent": ("comm.Allreduce(one, out)\nif rank != 1: comm.Allreduce(one, out)", ("absent", [1], 5)),
    "circle": ("comm.Recv(out, left)\ncomm.Send(one, right)", ("cycle", [], 4)),
}


@pytest.fixture(scope="module", params=["2021.9", "2021.10", "2021.14", "2021.18"])
def intel(request, tmp_path_factory):
    prefix = tmp_path_factory.mktemp("intel")
    wheels = [f"impi-{part}=={request.param}.*" for part in ("rt", "devel")]
    subprocess.run([UV, "pip", "install", "--python", sys.executable, "--prefix", prefix, *wheels], check=True)
    yield prefix
    shutil.rmtree(prefix)


@pytest.mark.parametrize("name", JOBS)
def test_a_job_gets_its_verdict(intel, tmp_path, name):
    source, expected = JOBS[name]
    (tmp_path / "job.py").write_text(PRELUDE + source)
    env = os.environ | {"MPI4PY_LIBMPI": f"{intel}/lib/libmpi.so.12", "I_MPI_ROOT": str(intel), "I_MPI_FABRICS": "shm"}
    launch = [intel / "bin/mpiexec.hydra", "-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo", "-n", "3"]
    record = [ALLRANKS, "record", "--out", "trace", "--timeout", "2", "--abort", "job.py"]
    subprocess.run([*ISOLATED, *launch, *record], cwd=tmp_path, env=env, stdin=subprocess.DEVNULL, timeout=60)
    report = allranks.load(tmp_path / "trace")
    assert (report.cause, report.culprits, report.site and report.site.line) == expected, str(report)
    if name == "healthy":
        assert ("3 collectives" in report.summary, list(report.notes)) == (True, [])
        assert (report.events.kind == "send").sum() == (report.events.kind == "receive").sum() == 12
