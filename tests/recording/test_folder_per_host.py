"""Real jobs whose ranks each have an --out of their own. `tests/hosts` has them on hosts of their own too."""

import re
import signal
import sys

import pytest

import allranks
from tests.ranks import eventually, free_address, words
from tests.recording.jobs import INITIALIZE, has_ended, launched, log_of, mpiexec, processes, record

MPI = "import os, queue, signal, time\nfrom mpi4py import MPI\ncomm = MPI.COMM_WORLD\nrank = comm.rank\n"
JAX = f"""{INITIALIZE}; import ctypes, os, signal, time; rank = jax.process_index()
from jax.experimental.multihost_utils import sync_global_devices
"""


def mpi_job(folder, source, outs, *flags):
    (folder / "job.py").write_text(MPI + source)
    command = [*mpiexec(1), *record(*flags, out=outs[0])]
    for out in outs[1:]:
        command += [":", "-n", "1", *record(*flags, out=out)]
    return launched(folder, [command])


def jax_job(folder, source, outs, *flags, size=None, before=()):
    (folder / "job.py").write_text(JAX + source)
    address, size = free_address(), str(size or len(outs))
    commands = [[*before, *record(*flags, out=out), address, size, str(rank)] for rank, out in enumerate(outs)]
    return launched(folder, commands)


def essentials(report):
    return report.cause, report.culprits, report.site and report.site.line


def verdicts(folder):
    """That of the log, once the job has ended. The hosts' folders must give the same."""
    eventually(lambda: has_ended(folder))
    from_log, from_folders = allranks.load(folder / "log"), allranks.load(*sorted(folder.glob("pod*")))
    assert essentials(from_log) == essentials(from_folders), f"{from_log}\n\n{from_folders}"
    return from_log


@pytest.mark.slow
def test_a_stall_of_mpi_is_ended_and_named_though_only_some_ranks_share_a_folder(tmp_path):
    source = "for step in range(9):\n    if (rank, step) == (2, 5):\n        queue.Queue().get()\n    comm.Barrier()\n"
    with mpi_job(tmp_path, source, ["pod0", "pod0", "pod1"], "--timeout", 1, "--abort") as [job]:
        assert job.wait(100) != 0
    assert essentials(verdicts(tmp_path)) == ("blocked", [2], 7)
    log = log_of(tmp_path)
    assert re.search(r"rank 2 of 3 on \S+ stands still in host code at job.py:7\.", log)
    assert "There is no record" not in log
    assert max(map(len, log.splitlines())) < 1000


def test_a_rank_of_mpi_that_is_killed_says_so_and_is_named(tmp_path):
    source = "comm.Barrier()\nif rank:\n    time.sleep(1)\n    os.kill(os.getpid(), signal.SIGKILL)\ncomm.Barrier()\n"
    with mpi_job(tmp_path, source, ["pod0", "pod1"]) as [job]:
        assert job.wait(100) != 0
    assert essentials(verdicts(tmp_path))[:2] == ("crash", [1])
    assert re.search(r"rank 1 of 2 on \S+ died in host code, after collective 1, Barrier at job.py:5", log_of(tmp_path))


@pytest.mark.exhaustive
def test_the_log_alone_shows_the_leak_of_a_rank_that_was_killed(tmp_path):
    source = """kept = []
for step in range(60):
    kept.append(b"x" * 6_000_000 * rank)
    comm.Barrier()
    time.sleep(0.03)
if rank:
    os.kill(os.getpid(), signal.SIGKILL)
comm.Barrier()
"""
    with mpi_job(tmp_path, source, ["pod0", "pod1"]) as [job]:
        assert job.wait(100) != 0
    text = str(allranks.load(tmp_path / "log"))
    assert re.search(r"Last use of memory: [34]\d\d\.\d MB on rank 1", text), text
    assert "note: The memory of rank 1 grows steadily" in text


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("start", "head", "failure", "told"),
    [
        (mpi_job, "comm.Barrier()", "ctypes.string_at(0)", "rank 0 died: segmentation fault  (crash)"),
        (mpi_job, "comm.Barrier()", "raise ValueError('bad')", "rank 0 raised ValueError: bad  (error)"),
        (jax_job, "sync_global_devices('a')", "os.kill(os.getpid(), signal.SIGKILL)", "rank 0 died  (crash)"),
        (jax_job, "sync_global_devices('a')", "raise ValueError('bad')", "rank 0 raised ValueError: bad  (error)"),
        (jax_job, "sync_global_devices('a')", "os._exit(3)", "rank 0 died: exited with status 3  (crash)"),
    ],
)
def test_the_log_gets_the_verdict_on_the_first_failure_and_none_on_its_victim(tmp_path, start, head, failure, told):
    victim = "import ctypes, faulthandler\nif rank:\n    faulthandler.enable()\n"
    source = f"{victim}{head}\nif rank == 0:\n    time.sleep(0.5)\n    {failure}\ntime.sleep(3)\n"
    with start(tmp_path, source, ["pod0", "pod1"]) as jobs:
        assert jobs[0].wait(100) != 0
        eventually(lambda: has_ended(tmp_path))
    assert re.findall(r"allranks: (.*\((?:crash|error)\))", log_of(tmp_path)) == [told], log_of(tmp_path)


@pytest.mark.exhaustive
def test_workers_of_a_pool_that_are_killed_after_their_work_get_no_word(tmp_path):
    source = """
import allranks, multiprocessing
multiprocessing.current_process().name = "worker"
allranks.record(f"pod{rank}")
sync_global_devices("work")
time.sleep(2 + 60 * rank)
os.kill(os.getpid(), signal.SIGKILL)
"""
    (tmp_path / "job.py").write_text(JAX + source)
    address = free_address()
    with launched(tmp_path, [[sys.executable, "job.py", address, "2", rank] for rank in "01"]) as jobs:
        assert all(job.wait(100) for job in jobs)
        eventually(lambda: has_ended(tmp_path))
    assert len(list(tmp_path.glob("pod*/run-*/rank-*"))) == 2
    assert not re.search("allranks[:-]", log_of(tmp_path)), log_of(tmp_path)


@pytest.mark.exhaustive
def test_an_idle_rank_of_mpi_does_not_end_those_at_work(tmp_path):
    source = """
pair = comm.Split(rank > 0)
while rank and not pair.allreduce(os.path.exists("go")):
    time.sleep(0.1)
comm.Barrier()
"""
    with mpi_job(tmp_path, source, ["pod0", "pod1", "pod2"], "--timeout", 1, "--abort") as [job]:
        eventually(lambda: "--abort does not end the job" in log_of(tmp_path))
        (tmp_path / "go").touch()
        assert job.wait(100) == 0
    assert "rank 0 goes on" in log_of(tmp_path)
    assert verdicts(tmp_path).cause == "none"


@pytest.mark.exhaustive
def test_a_hang_that_the_scheduler_ends_before_the_timeout_is_in_the_log(tmp_path):
    source = "signal.signal(signal.SIGTERM, signal.SIG_IGN)\nif rank == 0:\n    comm.Barrier()\n"
    with mpi_job(tmp_path, source, ["pod0", "pod1"]):
        eventually(lambda: len(list(tmp_path.glob("pod*/run-2-*/rank-*/clock"))) == 2)
        eventually(lambda: allranks.load(tmp_path).cause == "absent")
        for agent in processes(tmp_path, "allranks.agent"):
            agent.send_signal(signal.SIGTERM)
        eventually(lambda: len(re.findall(r":(\d+)of\1:", log_of(tmp_path))) == 2)
        assert essentials(allranks.load(tmp_path / "log")) == ("absent", [0], 7)


@pytest.mark.exhaustive
def test_a_healthy_job_of_jax_with_a_long_pause_on_one_rank_gets_no_word(tmp_path):
    source = """
sync_global_devices("start")
client = jax._src.distributed.global_state.client
for step in range(120 if rank else 0):
    client.wait_at_barrier(f"step {step}", 60_000, [1, 2])
    time.sleep(0.1)
time.sleep(0 if rank else 12)
sync_global_devices("end")
time.sleep(2)
print("stored", sorted(key for key, _ in client.key_value_dir_get_bytes("allranks/agents/job/.states")))
"""
    with jax_job(tmp_path, source, ["pod0", "pod1", "pod2"], "--timeout", 3, "--abort") as jobs:
        assert [job.wait(100) for job in jobs] == [0, 0, 0], log_of(tmp_path)
        eventually(lambda: has_ended(tmp_path))
    assert "allranks:" not in log_of(tmp_path)
    assert "allranks-state" not in log_of(tmp_path)
    assert log_of(tmp_path).count(f"stored {[f'allranks/agents/job/.states/{rank}' for rank in range(3)]}") == 3
    assert allranks.load(tmp_path).summary.startswith("no divergence: 3 ranks")


@pytest.mark.exhaustive
def test_a_rank_that_holds_the_gil_is_named_by_its_own_agent(tmp_path):
    source = "sync_global_devices('a')\ntime.sleep(1)\nif rank:\n    ctypes.PyDLL(None).sleep(600)\n"
    with jax_job(tmp_path, source + "sync_global_devices('b')\n", ["pod0", "pod1"], "--timeout", 4, "--abort") as jobs:
        assert all(job.wait(100) for job in jobs)
    assert essentials(verdicts(tmp_path)) == ("blocked", [1], 6)


@pytest.mark.exhaustive
def test_the_death_of_another_process_than_0_gets_its_verdict_in_the_log(tmp_path):
    source = "sync_global_devices('a')\ntime.sleep(1)\nif rank:\n    os.kill(os.getpid(), signal.SIGKILL)\n"
    with jax_job(tmp_path, source + "sync_global_devices('b')\n", ["pod0", "pod1"], "--timeout", 4, "--abort") as jobs:
        assert all(job.wait(100) for job in jobs)
    assert essentials(verdicts(tmp_path))[:2] == ("crash", [1])
    assert log_of(tmp_path).count("allranks: rank 1 vanished") == 1
    assert re.search(r"rank 1 of 2 on \S+ died in host code", log_of(tmp_path))


@pytest.mark.exhaustive
def test_a_sigterm_that_only_the_ranks_get_and_that_jax_ignores_brings_their_states(tmp_path):
    source = "sync_global_devices('a')\nprint('ready', flush=True)\ntime.sleep(600 * rank)\nsync_global_devices('b')\n"
    own_pipe = ["bash", "-c", 'exec "$@" 2> >(cat >&2)', "bash"]  # as in a container
    with jax_job(tmp_path, source, ["pod0", "pod1"], before=own_pipe) as jobs:
        eventually(lambda: log_of(tmp_path).count("ready") == 2)
        eventually(lambda: "rank 1 stays in host code" in words(allranks.load(tmp_path)))
        for job in jobs:
            job.send_signal(signal.SIGTERM)
        eventually(lambda: len(re.findall(r":(\d+)of\1:", log_of(tmp_path))) == 2)
        assert "rank 1 stays in host code while rank 0 waits" in words(allranks.load(tmp_path / "log"))


@pytest.mark.exhaustive
def test_in_a_job_that_never_forms_no_host_blames_those_that_it_cannot_see(tmp_path):
    with jax_job(tmp_path, "", ["pod0", "pod1"], "--timeout", 2, "--abort", size=3) as jobs:
        assert all(job.wait(100) for job in jobs)
    assert essentials(verdicts(tmp_path))[:2] == ("absent", [2])
    assert "never join" not in words(log_of(tmp_path))
