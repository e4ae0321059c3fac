"""Real leaks, in cells and under `record`."""

import re

import pytest

import allranks
from allranks.report import evidence_of
from tests.ranks import MPI_SETUP, eventually, sample
from tests.recording.jobs import log_of, recorded

pytestmark = pytest.mark.slow

LOOP = """
kept = []
for step in range(60):
    np.ones({scratch}).sum()
    batch = np.full(1_000_000, step, float)
    if {condition}:
        kept.append(batch[:4])
    comm.Barrier()
    time.sleep(0.025)
"""
WORKER = """
import subprocess, sys
code = "import sys\\nkept = []\\nfor line in sys.stdin:\\n    kept.append(b'x' * int(line))\\n    print(flush=True)"
with subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1, text=True) as worker:
    for step in range(150):
        print(2_000_000 * rank, file=worker.stdin, flush=True)
        worker.stdout.readline()
        comm.Barrier()
        time.sleep(0.02)
"""
# Stands for JAX's count, which CPUs lack.
COUNTED_DEVICES = """
from allranks.rank.probes.jax import device_memory
from allranks.rank.rank import Rank
real = device_memory.fullest_device
assert real() is None
device_memory.fullest_device = lambda: device_memory.DeviceReading(sum(a.nbytes for a in kept), 10**10, "device")
kept = []
Rank.of_this_process._tracer.device_memory.start()
"""
DEVICE_LOOP = """
for step in range(60):
    scratch = jnp.ones(3_000_000)
    logits = jnp.full(1_000_000, step, float)
    if rank == 1:
        kept.append(logits)
    float(x.sum())
    time.sleep(0.05)
"""


def leaks_in(report):
    return evidence_of(report)[1].evidence.leaks


@pytest.mark.cluster(2, "mpi")
@pytest.mark.parametrize("scratch", sample([0, 5_000_000], 0))
def test_a_cell_names_the_rank_and_the_line_whose_arrays_stay(ranks, scratch):
    report = ranks.healthy(LOOP.format(scratch=scratch, condition="rank == 1"))
    [leak] = leaks_in(report)
    assert leak.rank == 1
    assert leak.growth.size / leak.growth.calls == pytest.approx(8e6, rel=0.25)
    assert re.search(r"MB a call of Barrier.*It grows at cell\[\d+\]:5  batch = np.full", str(report), re.S), report


@pytest.mark.exhaustive
@pytest.mark.cluster(2, "mpi")
def test_a_cache_that_has_filled_gets_no_note(ranks):
    assert leaks_in(ranks.healthy(LOOP.format(scratch=0, condition="step < 30"))) == []


@pytest.mark.exhaustive
@pytest.mark.cluster(2, "mpi")
def test_a_leak_in_a_worker_counts_for_its_rank(ranks):
    report = ranks.healthy(WORKER)
    assert [leak.rank for leak in leaks_in(report)] == [1]
    assert "It grows in child processes" in str(report)


@pytest.mark.exhaustive
@pytest.mark.cluster(2)
@pytest.mark.spoils_cluster
def test_the_live_arrays_give_the_line_of_a_leak_on_a_device(ranks):
    ranks.healthy(COUNTED_DEVICES)
    [leak] = [leak for leak in leaks_in(ranks.healthy(DEVICE_LOOP)) if leak.on_device]
    assert (leak.rank, leak.site.code.split()[0], leak.limit.size) == (1, "logits", 10**10)


def test_a_recorded_job_hears_of_its_leak_once_while_it_runs_and_its_kill_shows_the_figures(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "800")
    source = MPI_SETUP + "import os" + LOOP.format(scratch=0, condition="rank == 1")
    source += """
while not os.path.exists("stop"):
    time.sleep(0.01)
if rank == 1:
    os.kill(os.getpid(), 9)
comm.Barrier()
"""
    with recorded(tmp_path, source, 2, "mpi") as [job]:
        eventually(lambda: "grows steadily" in log_of(tmp_path), seconds=20)
        (tmp_path / "stop").touch()
        job.wait()
    log, report = log_of(tmp_path), allranks.load(tmp_path / "trace")
    assert log.count("grows steadily") == 1, log
    assert re.search(r"allranks: note: The memory of rank 1 .* Slurm's allocation for ranks 0-1 reaches", log, re.S)
    assert report.cause == "crash"
    assert re.search(r"Last use of memory: .*[45]\d\d\.\d MB.* of 838.9 MB. That is far below", str(report)), report


@pytest.mark.exhaustive
def test_a_leak_that_is_not_urgent_reaches_the_log_at_the_end(tmp_path):
    with recorded(tmp_path, MPI_SETUP + LOOP.format(scratch=0, condition="True"), 2, "mpi") as [job]:
        assert job.wait() == 0
    log = log_of(tmp_path)
    assert log.count("grows steadily") == log.count("The memory of each of ranks 0-1") == 1, log
