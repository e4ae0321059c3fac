"""Real jobs that are recorded into a real S3 server, also while that is away."""

import contextlib
import os
import signal
import subprocess
import time

import psutil
import pytest

import allranks
from tests.ranks import ALLRANKS, eventually, free_address
from tests.recording.jobs import INITIALIZE, launched, log_of, mpiexec, processes
from tests.recording.test_surroundings import UNSHARE, needs_namespaces
from tests.store.s3 import BUCKET, SECRET

TRACES = f"{BUCKET}/traces"
WARNING = f"allranks: cannot write the trace to {TRACES}: "

MPI = "from mpi4py import MPI; rank, meet = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.Barrier"
JAX = INITIALIZE + (
    "; from jax.experimental.multihost_utils import sync_global_devices"
    "; rank, meet = jax.process_index(), lambda: sync_global_devices('step')"
)
# Rank 1 stalls at line 6, once there is a file `go`.
STALL = """
import os, time
while not os.path.exists('go'): time.sleep(0.05)
for step in range(5):
    if rank == 1 and step == 3:
        time.sleep(1000)
    meet()
"""


def record(*flags, out=TRACES):
    return [ALLRANKS, "record", "--out", out, *map(str, flags), "job.py"]


def jax_job(folder, source, *flags):
    (folder / "job.py").write_text(JAX + source)
    address = free_address()
    return launched(folder, [[*record(*flags), address, "2", str(rank)] for rank in range(2)])


def mpi_job(folder, source, *flags):
    (folder / "job.py").write_text(MPI + source)
    return launched(folder, [mpiexec(2) + record(*flags)])


def verdict_in_store():
    with contextlib.suppress(allranks.AllranksError):
        report = allranks.load(TRACES)
        if report.findings:
            return report.cause, report.culprits, report.site.line
    return None


def has_snapshots(s3):
    return len({file.parent for file in s3.folder.glob("bucket/traces/run-[0-9]*/rank-*/snapshot-*")}) == 2


@pytest.mark.slow
def test_a_hang_of_mpi_is_named_in_the_log_and_from_the_store(s3, tmp_path):
    (tmp_path / "go").touch()
    with mpi_job(tmp_path, STALL, "--timeout", 2, "--abort") as [job]:
        assert job.wait(100) != 0
    log = log_of(tmp_path)
    assert log.count("(blocked") == 1
    assert f"allranks report {TRACES}/run-2-ranks-" in log
    assert "cannot write" not in log
    assert verdict_in_store() == ("blocked", [1], 6)
    assert sorted(os.listdir(tmp_path)) == ["go", "job.py", "log"]


@pytest.mark.slow
def test_a_job_whose_store_is_cut_off_gets_its_verdict_and_its_trace_catches_up(s3, tmp_path):
    with jax_job(tmp_path, STALL, "--timeout", 3):
        eventually(lambda: has_snapshots(s3))
        s3.stop()
        (tmp_path / "go").touch()
        eventually(lambda: "(blocked" in log_of(tmp_path) and WARNING in log_of(tmp_path))
        s3.start()
        assert eventually(verdict_in_store) == ("blocked", [1], 6)
        assert log_of(tmp_path).count(WARNING) == 1


@pytest.mark.slow
def test_a_job_that_may_not_write_runs_as_usual_with_a_warning(s3, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"another-{SECRET}")
    (tmp_path / "job.py").write_text("import sys\nprint({'fsspec', 's3fs', 'botocore'} & sys.modules.keys())")
    job = subprocess.run(record(), cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert (job.returncode, job.stdout) == (0, "set()\n")
    [line] = job.stderr.splitlines()
    assert line.startswith(f"{WARNING}the store does not accept the credentials. The job goes on.")
    assert SECRET not in line


@pytest.mark.exhaustive
def test_a_job_that_never_forms_is_named_from_its_start_up_folder(s3, tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, time\nif os.environ['PMI_RANK'] == '1': time.sleep(1000)\nfrom mpi4py import MPI"
    )
    with launched(tmp_path, [mpiexec(2) + record("--timeout", 3, "--abort")]) as [job]:
        assert job.wait(100) != 0
    report = allranks.load(TRACES)
    assert (report.culprits, report.site.line) == ([1], 2)
    assert f"allranks: {report.summary}" in log_of(tmp_path)


@pytest.mark.exhaustive
def test_a_job_ends_though_its_store_never_answers(s3, tmp_path):
    with mpi_job(tmp_path, STALL.replace("1000", "0")) as [job]:
        eventually(lambda: has_snapshots(s3))
        s3.process.send_signal(signal.SIGSTOP)
        (tmp_path / "go").touch()
        assert job.wait(100) == 0
    assert log_of(tmp_path).count(f"{WARNING}the store does not answer.") == 1


@pytest.mark.exhaustive
def test_a_job_whose_store_hangs_from_the_start_ends_with_one_warning(s3, tmp_path):
    s3.process.send_signal(signal.SIGSTOP)
    with mpi_job(tmp_path, "\nmeet()") as [job]:
        assert job.wait(100) == 0
    [line] = log_of(tmp_path).splitlines()
    assert line.startswith(f"{WARNING}the store does not answer.")


@pytest.mark.exhaustive
def test_a_job_that_sigterm_ends_leaves_its_last_steps_and_is_no_crash(s3, tmp_path):
    source = (
        "\nimport time\nfor _ in range(50): meet()\nprint('ready', flush=True)\nwhile True: meet(); time.sleep(0.1)"
    )
    with mpi_job(tmp_path, source) as [job]:
        eventually(lambda: has_snapshots(s3) and log_of(tmp_path).count("ready") == 2)
        for process in processes(tmp_path, "allranks.agent") + processes(tmp_path, "job.py"):  # as Slurm does
            if process.pid != job.pid:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.terminate()
        job.wait(100)
    report = allranks.load(TRACES)
    assert not report.findings, report
    assert (report.events["kind"] == "collective").sum() >= 100


@pytest.mark.exhaustive
@needs_namespaces
def test_a_container_that_goes_on_after_sigterm_is_stored_before_it_is_killed(s3, tmp_path):
    source = "\nimport signal, time\nsignal.signal(signal.SIGTERM, print)\nwhile True: meet(); time.sleep(0.1)"
    (tmp_path / "job.py").write_text(MPI + source)

    def snapshots():
        return set(s3.folder.glob("bucket/traces/*/rank-0/snapshot-*"))

    with launched(tmp_path, [[*UNSHARE, "--pid", "--fork", "--mount-proc", *record()]]) as [job]:
        eventually(snapshots)
        time.sleep(2)  # for the writes that follow the start
        before = snapshots()
        [process_1] = psutil.Process(job.pid).children()
        process_1.terminate()
        eventually(lambda: snapshots() - before, 30)  # the next minute's would be later
        assert job.poll() is None


@pytest.mark.exhaustive
def test_a_hang_of_mpi_whose_store_is_away_is_named_from_the_log(s3, tmp_path):
    s3.stop()
    (tmp_path / "go").touch()

    def culprits_in_log():
        with contextlib.suppress(allranks.AllranksError):
            return allranks.load(tmp_path / "log").culprits

    with mpi_job(tmp_path, STALL, "--timeout", 2):
        assert eventually(culprits_in_log) == [1]


@pytest.mark.exhaustive
def test_ranks_that_are_killed_leave_their_last_steps(s3, tmp_path):
    source = "\nimport time\nfor _ in range(50): meet()\nprint('ready', flush=True)\ntime.sleep(1000)"
    with jax_job(tmp_path, source) as jobs:
        eventually(lambda: log_of(tmp_path).count("ready") == 2)
        for job in jobs:
            job.send_signal(signal.SIGKILL)
        for job in jobs:
            job.wait(100)
    report = allranks.load(TRACES)
    assert report.cause == "crash"
    assert (report.events["kind"] == "collective").sum() >= 100


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("rest", ["", "while not MPI.COMM_WORLD.bcast(os.path.exists('stop')): time.sleep(0.05)"])
def test_a_fault_of_mpi_that_does_not_hang_is_told_once(s3, tmp_path, rest):
    source = f"\nimport os, time, numpy\nMPI.COMM_WORLD.Bcast(numpy.ones(2, 'if'[rank]))\n{rest}"
    with mpi_job(tmp_path, source) as [job]:
        eventually(lambda: "(mismatch" in log_of(tmp_path), 30)
        (tmp_path / "stop").touch()
        assert job.wait(100) == 0
    assert log_of(tmp_path).count("allranks: ") == 1, log_of(tmp_path)
