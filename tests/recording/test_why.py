"""A recorded job says why its ranks diverged, in its log and in a later report, however it ends."""

import signal

import pytest

import allranks
from tests.ranks import eventually, words
from tests.recording.jobs import has_ended, log_of, processes, recorded, report_so_far

SECRET = "hunter2-hunter2"

# On some versions of JAX the two reductions pair silently. Both ranks then run on, and hang only after the last step.
OWN_CLOCKS = f"""
import jax.numpy as jnp, numpy as np
rank = jax.process_index()
rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("data",)), jax.P("data"))
train = jax.jit(lambda w: w - w.mean() / 2)

def evaluate(w):
    return float(jnp.abs(w).max())

def main(every=30.0, token={SECRET[::-1]!r}[::-1]):
    w = jax.make_array_from_process_local_data(rows, np.arange(4, dtype=np.float32) + rank)
    for step in range(100):
        w = train(w).block_until_ready()
        elapsed = step * (0.76 if rank else 0.74)
        if elapsed > every and token:
            print("evaluation", evaluate(w))

main()
"""
MPI = "import ctypes, os, signal, time\nfrom mpi4py import MPI\ncomm = MPI.COMM_WORLD\n"
LEAVES_EARLY = f"""{MPI}
for step in range(9):
    losses = [1.0, 1.0 / (1 + step * comm.rank)]
    if losses[1] < 0.3:
        break
    comm.Barrier()
"""


def reports_of(folder):
    """The job's log and a later report, each on one line."""
    eventually(lambda: has_ended(folder))
    return [" ".join(log_of(folder).split()), words(allranks.load(folder / "trace"))]


def test_a_hang_is_ended_and_both_log_and_report_give_the_condition_but_no_text(tmp_path):
    with recorded(tmp_path, OWN_CLOCKS, 2, flags=["--timeout", 4, "--abort"]) as jobs:
        assert all(job.wait(100) for job in jobs)
    for text in reports_of(tmp_path):
        assert "They diverge at job.py:15 if elapsed > every and token:" in text
        assert "elapsed 29.6 on rank 0, 30.4 on rank 1" in text
        assert "step 41 on rank 0, 40 on rank 1" in text
    for file in (tmp_path / "trace").rglob("*"):
        assert file.is_dir() or SECRET.encode() not in file.read_bytes()


def test_a_rank_that_waits_in_mpi_finalize_has_answered_beforehand(tmp_path):
    with recorded(tmp_path, LEAVES_EARLY, 2, "mpi", flags=["--timeout", 1, "--abort"]) as [job]:
        assert job.wait(100) != 0
    for text in reports_of(tmp_path):
        assert "They diverge at job.py:7 if losses[1] < 0.3:" in text
        assert "losses[1] 1.0 on rank 0, 0.25 on rank 1" in text


@pytest.mark.slow
def test_a_job_that_the_scheduler_ends_before_the_timeout_has_its_reason(tmp_path):
    with recorded(tmp_path, LEAVES_EARLY, 2, "mpi") as [job]:
        eventually(lambda: (report := report_so_far(tmp_path)) and "0.25" in str(report) and "1.0" in str(report))
        for process in processes(tmp_path, "allranks"):
            process.send_signal(signal.SIGTERM)
        job.wait(100)
    log, report = reports_of(tmp_path)
    assert "allranks:" not in log
    assert "losses[1] 1.0 on rank 0, 0.25 on rank 1" in report


@pytest.mark.slow
def test_ranks_that_die_in_their_unequal_calls_leave_the_values_of_those_calls(tmp_path):
    source = f"""{MPI}
def main():
    for step in range(5):
        width = 4000 if step == 3 and comm.rank else 8
        comm.Allreduce([bytearray(width), MPI.INT], [bytearray(width), MPI.INT])
main()
"""
    with recorded(tmp_path, source, 2, "mpi") as [job]:
        assert job.wait(100) != 0
    _, report = reports_of(tmp_path)
    assert "width 8 on rank 0, 4000 on rank 1" in report


@pytest.mark.slow
def test_ranks_that_ran_on_give_the_values_at_their_divergence_though_one_holds_the_gil(tmp_path):
    source = f"""{MPI}
for step in range(30):
    is_due = step == 10 + comm.rank
    if is_due:
        comm.Allreduce([bytearray(4), MPI.INT], [bytearray(4), MPI.INT], MPI.MAX)
    comm.Allreduce([bytearray(4), MPI.INT], [bytearray(4), MPI.INT])
ctypes.PyDLL(None).sleep(600) if comm.rank else comm.Barrier()
"""
    with recorded(tmp_path, source, 2, "mpi", flags=["--timeout", 1, "--abort"]) as [job]:
        assert job.wait(100) != 0
    for text in reports_of(tmp_path):
        assert "They diverge at job.py:7 if is_due: is_due True on rank 0, False on rank 1" in text
