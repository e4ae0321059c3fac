"""`allranks peek` from the outside: its arguments, its files, its errors, and what it leaves of the job."""

import json
import os
import signal
import subprocess
import sys
import types

import psutil
import pytest

from allranks.frontends.cli import main as cli
from allranks.readers.stacks import access, watching
from allranks.readers.stacks.discovery import Tree
from tests.peek import jobs
from tests.ranks import ALLRANKS, eventually

STARVED = """
def load():
    time.sleep(1000)
multiprocessing.get_context("fork").Process(target=load, daemon=True).start()
os.mkfifo(f"batches-{rank}")
ready()
if rank == 1:
    open(f"batches-{rank}").read()  # <b>here</b>
comm.Allreduce(a, b)
"""
PLAIN = "import os, time\nopen('ready-0', 'w').close()\ntime.sleep(1000)"


@pytest.fixture
def peek(capsys, monkeypatch):
    """Returns the exit status, stdout and stderr."""
    monkeypatch.setattr(watching, "SECONDS", 1.0)
    monkeypatch.setattr(watching, "LONGEST", 2.0)

    def peek(*arguments):
        return cli.main(["peek", *map(str, arguments)]), *capsys.readouterr()

    return peek


def test_a_launcher_and_a_list_of_all_processes_give_one_verdict_and_the_job_goes_on(peek, tmp_path):
    jobs.write(tmp_path, "mpi", STARVED)
    with jobs.running(tmp_path, jobs.commands("mpi", 2), 2) as [launcher]:
        status, text, _ = peek(launcher, "--html", tmp_path / "page.html", "--json", tmp_path / "found.json")
        found = json.loads((tmp_path / "found.json").read_text())
        assert list(found) == ["cause", "culprits", "site", "summary", "findings", "notes", "delays", "unmeasured"]
        assert (status, found["cause"], found["culprits"]) == (1, "blocked", [1])
        assert text.startswith("rank 1 stays in host code while rank 0 waits  (blocked)")
        page = (tmp_path / "page.html").read_text()
        assert found["summary"] in page
        assert "<b>here</b>" not in page

        family = [process.pid for process in psutil.Process(launcher).children(recursive=True)]
        ranks_and_loaders = [pid for pid in family if psutil.Process(pid).name().startswith("python")]
        assert len(ranks_and_loaders) == 4
        status, output, _ = peek(*reversed(ranks_and_loaders), "--json", "-")
        assert (status, json.loads(output)["summary"]) == (1, found["summary"])

        (tmp_path / "batches-1").write_text("")
        assert psutil.Process(launcher).wait(60) == 0


@pytest.mark.slow
def test_a_python_launcher_is_no_rank_and_nor_are_the_ranks_loaders(peek, tmp_path):
    body = """
    subprocess.Popen([sys.executable, "-c", "import jax, time; time.sleep(1000)"])
    ready()
    if rank == 0:
        queue.Queue().get()
    float(total(x))
    """
    jobs.write(tmp_path, "jax", body)
    launch = f"""\
import jax, os, subprocess
commands = {jobs.commands("jax", 2)}
ranks = [subprocess.Popen(commands[rank], env=os.environ | dict(RANK=str(rank))) for rank in (1, 0)]
ranks[0].wait()
"""
    with jobs.running(tmp_path, [[sys.executable, "-c", launch]], 2) as [launcher]:
        status, text, _ = peek(launcher)
    assert status == 1
    assert text.startswith("rank 0 stays in host code while rank 1 waits  (blocked)")


def test_a_stopped_rank_is_named_and_stays_stopped(peek, tmp_path):
    jobs.write(tmp_path, "mpi", "ready()\nif rank == 1:\n    signal.raise_signal(signal.SIGSTOP)\ncomm.Barrier()")
    with jobs.running(tmp_path, jobs.commands("mpi", 2), 2) as [launcher]:
        family = psutil.Process(launcher).children(recursive=True)
        [stopped] = eventually(lambda: [each for each in family if each.status() == psutil.STATUS_STOPPED])
        status, text, _ = peek(launcher)
        assert status == 1
        assert text.startswith("rank 1 is frozen: the process is stopped  (runtime)")
        assert f"kill -CONT {stopped.pid}" in text
        assert stopped.status() == psutil.STATUS_STOPPED
        stopped.send_signal(signal.SIGCONT)
        assert psutil.Process(launcher).wait(60) == 0


def test_a_python_program_without_jax_or_mpi_gets_no_finding_and_a_hint(peek, tmp_path):
    with jobs.running(tmp_path, [[sys.executable, "-c", jobs.IMPORTS + PLAIN]], 1) as [pid]:
        status, text, _ = peek(pid)
    assert status == 0
    assert "No process that was seen has loaded JAX or MPI" in text


@pytest.mark.skipif(os.geteuid() != 0, reason="a PID namespace needs root")
def test_a_thread_in_a_container_is_seen_to_sleep(tmp_path):
    command = ["unshare", "--pid", "--fork", "--kill-child", sys.executable, "-c", jobs.IMPORTS + PLAIN]
    with jobs.running(tmp_path, [command], 1) as [pid]:
        [process] = psutil.Process(pid).children()
        eventually(lambda: process.status() == psutil.STATUS_SLEEPING)
        [seen] = watching.watch(Tree().named_ranks([pid]), 1.0)
    assert seen.place.line.line == (jobs.IMPORTS + PLAIN).count("\n") + 1
    assert not seen.ran
    assert not seen.moved


def test_a_process_that_is_no_python_or_has_ended_is_refused(peek, tmp_path):
    with jobs.running(tmp_path, [["sleep", "1000"]], 0) as [pid]:
        status, _, error = peek(pid)
        assert status == 2
        assert f"No Python program runs in or under process {pid}." in error
    status, _, error = peek(pid)
    assert status == 2
    assert f"There is no process {pid} on" in error


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ([], "either process ids or --job"),
        (["1", "--job", "1"], "either process ids or --job"),
        (["0"], "There is no process 0"),
        (["--job", "train"], "'train' is not a Slurm job"),
        (["--job", "1"], "squeue is not on PATH"),
        (["--job", "1", "--html", "/no/such/page.html"], "Cannot write /no/such/page.html"),
    ],
)
def test_a_wrong_call_is_explained(peek, arguments, says, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    status, _, error = peek(*arguments)
    assert status == 2
    assert says in error


def test_where_ptrace_is_forbidden_it_says_so_and_gives_a_remedy(tmp_path):
    undumpable = "import ctypes\nctypes.CDLL(None).prctl(4, 0, 0, 0, 0)\n"
    without_capability = ["setpriv", "--bounding-set=-sys_ptrace"] if os.geteuid() == 0 else []
    with jobs.running(tmp_path, [[sys.executable, "-c", undumpable + PLAIN]], 1) as [pid]:
        result = subprocess.run([*without_capability, ALLRANKS, "peek", str(pid)], capture_output=True, text=True)
    assert result.returncode == 2
    assert f"Cannot read process {pid}: ptrace is forbidden." in result.stderr
    assert "as root" in result.stderr


@pytest.mark.parametrize(
    ("scope", "user", "says"),
    [("1", 1000, "ptrace_scope=0"), ("3", 0, "even for root"), ("0", 1001, "It belongs to"), ("0", 0, "SYS_PTRACE")],
)
def test_the_remedy_fits_the_obstacle(scope, user, says, tmp_path, monkeypatch):
    (tmp_path / "scope").write_text(scope)
    monkeypatch.setattr(access, "YAMA", tmp_path / "scope")
    monkeypatch.setattr(os, "geteuid", lambda: user)
    monkeypatch.setattr(psutil.Process, "uids", lambda _: types.SimpleNamespace(real=1000))
    assert says in str(access.forbidden(os.getpid()))
