"""Jobs in which only some ranks are recorded, and jobs that follow each other or get a rank back."""

import sys

import pytest

import allranks
from tests.ranks import JAX_VERSION, eventually, free_address
from tests.recording.jobs import INITIALIZE, has_ended, launched, log_of, mpiexec, record

pytestmark = pytest.mark.slow

MPI = "import os, time\nimport numpy as np\nfrom mpi4py import MPI\ncomm = MPI.COMM_WORLD\n"
PLAIN = [sys.executable, "job.py"]


def run_mixed(folder, source, recorded):
    """Three MPI ranks. Returns the exit status and the log."""
    (folder / "job.py").write_text(MPI + source)
    first, *others = (record("--timeout", 1, "--abort") if rank in recorded else PLAIN for rank in range(3))
    command = mpiexec(1) + first
    for other in others:
        command += [":", "-n", "1", *other]
    with launched(folder, [command]) as [job]:
        status = job.wait(100)
        eventually(lambda: has_ended(folder))
    return status, log_of(folder)


HEALTHY = """
data = np.arange(32, dtype="u1") * (comm.rank == 0)
comm.Bcast(data)
assert data.sum() == 496 and comm.allreduce(1) == 3
ring = comm.Dup()
assert ring.sendrecv(comm.rank, (comm.rank + 1) % 3) == (comm.rank - 1) % 3
if comm.rank == 1:
    time.sleep(5)  # for all that the others can know, it works with more ranks that are not recorded
    comm.Recv(np.empty(1 << 20), 0)
elif comm.rank == 0:
    comm.Send(np.zeros(1 << 20), 1)
comm.Barrier()
"""


@pytest.mark.parametrize(
    ("recorded", "others"), [([0, 2], "rank 1"), pytest.param([2], "ranks 0-1", marks=pytest.mark.exhaustive)]
)
def test_a_healthy_job_is_neither_disturbed_nor_ended_nor_blamed(tmp_path, recorded, others):
    status, log = run_mixed(tmp_path, HEALTHY, recorded)
    assert status == 0, log
    assert log.count(f"There is no record of {others}") == 1
    report = allranks.load(tmp_path / "trace")
    assert report.summary.startswith("no finding, but evidence is missing")
    assert report.notes == [f"The trace holds nothing of {others}."]


@pytest.mark.exhaustive
def test_recorded_ranks_that_disagree_get_their_verdict(tmp_path):
    source = "comm.Barrier()\ncomm.Bcast(np.zeros(1), root=comm.rank) if comm.rank else time.sleep(1)\n"
    run_mixed(tmp_path, source, [1, 2])
    report = allranks.load(tmp_path / "trace")
    assert (report.cause, report.site.line) == ("mismatch", 6), str(report)


def test_the_death_of_a_rank_that_is_not_recorded_is_not_blamed_on_the_others(tmp_path):
    status, _ = run_mixed(tmp_path, "time.sleep(1.5)\nos._exit(3) if comm.rank == 1 else comm.Barrier()\n", [0, 2])
    assert status != 0
    assert allranks.load(tmp_path / "trace").cause == "none"


def test_jax_ranks_share_a_run_though_process_0_is_not_recorded(tmp_path):
    source = "\nfrom jax.experimental.multihost_utils import sync_global_devices\nsync_global_devices('a')\n"
    (tmp_path / "job.py").write_text(INITIALIZE + source)
    address = free_address()
    commands = [[*(record() if rank else PLAIN), address, "3", str(rank)] for rank in range(3)]
    with launched(tmp_path, commands) as jobs:
        assert [job.wait(100) for job in jobs] == [0, 0, 0]
        eventually(lambda: has_ended(tmp_path))
    report = allranks.load(tmp_path / "trace")
    assert (report.cause, report.notes) == ("none", ["The trace holds nothing of rank 0."])


RECOVERABLE = """
import os, sys, time
import jax
jax.config.update("jax_enable_recoverability", True)
address, rank, life = sys.argv[1], int(sys.argv[2]), sys.argv[3]
options = dict(coordinator_bind_address=address, cluster_detection_method="deactivate", heartbeat_timeout_seconds=2)
jax.distributed.initialize(address, 2, rank, **options)
if life == "first":
    os._exit(3)
if life == "second":
    time.sleep(6)
    open("done", "w").close()
while not os.path.exists("done"):
    time.sleep(0.1)
time.sleep(1 - rank)
"""


@pytest.mark.skipif(JAX_VERSION < [0, 10], reason="recoverability is tested from jax 0.10 on")
@pytest.mark.exhaustive
def test_a_restarted_rank_keeps_its_predecessors_trace_and_the_job_is_not_ended(tmp_path):
    (tmp_path / "job.py").write_text(RECOVERABLE)
    address = free_address()
    twice = ["sh", "-c", '"$@" first; "$@" second', "sh", *record(), address, "1"]
    with launched(tmp_path, [[*record("--timeout", 8, "--abort"), address, "0", "only"], twice]) as jobs:
        assert [job.wait(100) for job in jobs] == [0, 0], log_of(tmp_path)
        eventually(lambda: has_ended(tmp_path))
    report = allranks.load(tmp_path / "trace")
    assert (report.cause, report.culprits, report.site.line) == ("crash", [1], 9), str(report)
    [successor] = tmp_path.glob("trace/run-*/restart-1-of-rank-1")
    assert str(successor) in str(report)
    assert allranks.load(successor).cause == "none"
