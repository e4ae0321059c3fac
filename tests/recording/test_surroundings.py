"""`record` where things go wrong around the job: its disk, its scheduler, its container and our own agent."""

import os
import shutil
import signal
import subprocess

import psutil
import pytest

import allranks
from tests.ranks import eventually
from tests.recording.jobs import has_ended, kill, launched, log_of, mpiexec, processes, record, recorded, report_so_far

pytestmark = pytest.mark.slow

MPI = "import os, signal, sys, time\nfrom mpi4py import MPI\ncomm = MPI.COMM_WORLD\ncomm.Barrier()\n"
WAIT_FOR_GO = "print('ready', flush=True)\nwhile not os.path.exists('go'): time.sleep(0.05)\n"
LONE_BARRIER = "if comm.rank == 0: comm.Barrier()\n"
UNSHARE = ["unshare", "--map-root-user"]

needs_namespaces = pytest.mark.skipif(
    not shutil.which("unshare") or subprocess.run([*UNSHARE, "--mount", "--pid", "--fork", "true"]).returncode != 0,
    reason="this user may not create namespaces",
)


def wait_until_ready(folder, size):
    eventually(lambda: log_of(folder).count("ready") == size)
    eventually(lambda: len(list(folder.glob("trace/run-[0-9]*/rank-*/clock*"))) == size)


@pytest.mark.exhaustive
def test_a_job_that_was_suspended_for_longer_than_the_timeout_goes_on(tmp_path):
    source = (
        MPI + "if comm.rank:\n    print('ready', flush=True)\n    for _ in range(15): time.sleep(0.1)\ncomm.Barrier()"
    )
    with recorded(tmp_path, source, 2, "mpi", flags=["--timeout", 4, "--abort"]) as [job]:
        eventually(lambda: "ready" in log_of(tmp_path))
        family = processes(tmp_path, "allranks")
        for process in family:
            process.suspend()
        psutil.wait_procs(family, timeout=8)
        for process in family:
            process.resume()
        assert job.wait(100) == 0
    assert "allranks" not in log_of(tmp_path)


@pytest.mark.exhaustive
def test_a_trace_whose_folder_is_cleared_is_written_again(tmp_path):
    with recorded(tmp_path, MPI + WAIT_FOR_GO + LONE_BARRIER, 2, "mpi", flags=["--timeout", 2, "--abort"]) as [job]:
        wait_until_ready(tmp_path, 2)
        shutil.rmtree(tmp_path / "trace", ignore_errors=True)
        (tmp_path / "go").touch()
        assert job.wait(100) != 0
    report = allranks.load(tmp_path / "trace")
    assert (report.cause, report.culprits, report.site.line) == ("absent", [0], 7)


@needs_namespaces
def test_a_hang_on_a_full_disk_is_ended_and_the_report_does_not_call_it_healthy(tmp_path):
    fill = "time.sleep(2)\nos.system('cat /dev/zero > trace/checkpoint')\nfor _ in range(500): comm.Barrier()\n"
    (tmp_path / "job.py").write_text(MPI + fill + LONE_BARRIER)
    (tmp_path / "trace").mkdir()
    script = 'mount -t tmpfs -o size=1m x trace; "$@"; echo "status $?"; rm trace/checkpoint; cp -a trace kept'
    command = [*UNSHARE, "--mount", "sh", "-c", script, "sh", *mpiexec(2), *record("--timeout", 2, "--abort")]
    with launched(tmp_path, [command]) as [job]:
        job.wait(100)
    log = log_of(tmp_path)
    assert "No space left on device" in log
    assert "status 0" not in log
    assert "no divergence" not in allranks.load(tmp_path / "kept").summary


@needs_namespaces
@pytest.mark.parametrize(
    ("source", "status", "summary"),
    [("raise SystemExit(0)", 0, "no divergence"), ("import ctypes\nctypes.string_at(0)", 139, "SIGSEGV")],
)
def test_process_1_of_a_container_keeps_its_status_and_leaves_a_trace(tmp_path, source, status, summary):
    (tmp_path / "job.py").write_text(source)
    with launched(tmp_path, [[*UNSHARE, "--pid", "--fork", "--mount-proc", *record()]]) as [job]:
        assert job.wait(100) == status
    assert summary in allranks.load(tmp_path / "trace").summary


def test_a_job_outlives_its_agents_and_the_report_says_that_the_end_is_unknown(tmp_path):
    source = MPI + WAIT_FOR_GO + "for _ in range(2000): comm.Barrier(); print('noise' * 20, file=sys.stderr)"
    with recorded(tmp_path, source, 2, "mpi") as [job]:
        wait_until_ready(tmp_path, 2)
        for agent in processes(tmp_path, "allranks.agent.to_storage.agent"):
            agent.kill()
        (tmp_path / "go").touch()
        assert job.wait(100) == 0
    assert log_of(tmp_path).count("noise") == 2 * 2000 * 20
    assert "no divergence" not in allranks.load(tmp_path / "trace").summary


def test_a_kill_is_not_put_down_to_memory_without_evidence(tmp_path):
    source = MPI + "if comm.rank:\n    time.sleep(1)\n    os.kill(os.getpid(), signal.SIGKILL)\ncomm.Barrier()"
    with recorded(tmp_path, source, 2, "mpi") as [job]:
        assert job.wait(100) != 0
        eventually(lambda: has_ended(tmp_path))
    report = allranks.load(tmp_path / "trace")
    assert (report.cause, report.culprits) == ("crash", [1])
    assert "memory" not in report.summary
    assert "usually" not in str(report)


@pytest.mark.exhaustive
def test_a_job_that_is_killed_as_a_whole_keeps_the_verdict_on_its_hang(tmp_path):
    hang = "for step in range(2):\n    time.sleep(600 * step * comm.rank)\n    comm.Barrier()"
    with recorded(tmp_path, MPI + hang, 2, "mpi") as jobs:
        eventually(lambda: (report := report_so_far(tmp_path)) and report.cause == "blocked")
        for process in processes(tmp_path, "allranks record"):
            os.kill(process.pid, signal.SIGKILL)
        kill(jobs)
    report = allranks.load(tmp_path / "trace")
    assert (report.cause, report.culprits) == ("blocked", [1]), str(report)


def test_a_trace_says_that_it_stops_where_the_process_replaced_itself(tmp_path):
    with recorded(tmp_path, "import os\nos.execvp('true', ['true'])", 1, "mpi") as [job]:
        assert job.wait(100) == 0
    report = allranks.load(tmp_path / "trace")
    assert report.cause == "none"
    assert "no divergence" not in report.summary
    assert "replaced itself with" in str(report)


def test_nccls_warning_is_found_in_a_file_of_stdout_alone(tmp_path):
    warning = "alder:12:34 [0] enqueue.cc:1 NCCL WARN Cuda failure 700"
    (tmp_path / "job.py").write_text(
        MPI + WAIT_FOR_GO + f"print({warning!r}, 'Check failed: mine', sep='\\n', flush=True)\nos.abort()"
    )
    with launched(tmp_path, [["sh", "-c", 'exec "$@" > out', "sh", *record()]]) as [job]:
        eventually(lambda: list(tmp_path.glob("trace/run-*/rank-0/clock*")))
        (tmp_path / "go").touch()
        job.wait(100)
        eventually(lambda: has_ended(tmp_path))
    text = " ".join(str(allranks.load(tmp_path / "trace")).split())
    assert warning in text
    assert "wrote: Check failed" not in text
