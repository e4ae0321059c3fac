"""Faults that let a recorded job run on reach its log, once, and end it only under --abort-on."""

import os

import pytest

import allranks
from tests.ranks import ALLRANKS, JAX_SETUP, MPI_SETUP, eventually, free_address
from tests.recording.jobs import INITIALIZE, launched, log_of, recorded

pytestmark = pytest.mark.slow
exhaustive = pytest.mark.exhaustive

TRAINING = (
    JAX_SETUP
    + """
@jax.jit
def update(w, batch, rate):
    return w - rate * batch.mean(), {"loss": (w * batch).mean()}
def train(steps, rate=lambda step: 0.5, bad_step=None):
    w = np.float32(1)
    for step in steps:
        batch = spread([np.nan if (rank, step) == (1, bad_step) else rank + 2.0])
        w, metrics = update(w, batch, rate(step))
def until_stopped():
    for step in range(10**9):
        if multihost_utils.broadcast_one_to_all(os.path.exists("stop")):
            return
        time.sleep(0.01)
        yield step
"""
)
MPI_LOOP = MPI_SETUP + "import os\n{}\nwhile not comm.bcast(os.path.exists('stop')): time.sleep(0.01)\n"
MPI_FAULTS = {
    "reductions": ("mismatch", "comm.Allreduce(np.ones(2), np.ones(2), MPI.MAX if rank else MPI.SUM)"),
    "element types": ("mismatch", "comm.Bcast(np.ones(2, 'if'[rank]))"),
    "a message's type": ("mismatch", "comm.Recv(np.ones(2, 'i'), 0) if rank else comm.Send(np.ones(2, 'f'), 1)"),
    "counts": ("mismatch", "comm.Gatherv(np.ones(2), [np.ones(5), [2, 3]])"),
    "a changed buffer": (
        "values",
        "a = np.ones(2); r = comm.Isend(a, 1 - rank); a += 1; comm.Recv(np.ones(2), 1 - rank); r.Wait()",
    ),
}


def training(folder, source, *flags, is_shared=True):
    (folder / "job.py").write_text(INITIALIZE + TRAINING + source)
    address, commands = free_address(), []
    for rank in "01":
        out = "trace" if is_shared else f"trace-{rank}"
        commands.append([ALLRANKS, "record", "--out", out, *flags, "job.py", address, "2", rank])
    return launched(folder, commands)


def statuses(jobs):
    return [job.wait(60) for job in jobs]


def stop_once_logged(folder, *words):
    eventually(lambda: all(word in log_of(folder) for word in words))
    (folder / "stop").touch()


@pytest.mark.parametrize("is_shared", [False, pytest.param(True, marks=exhaustive)])
def test_late_values_and_a_nan_are_told_once_while_the_job_runs_on(tmp_path, is_shared):
    source = "train(until_stopped(), lambda step: 0.5 + rank * (step >= 50), bad_step=60)"
    told = "(values, at collective", "turned NaN at launch 61"
    with training(tmp_path, source, "--abort", is_shared=is_shared) as jobs:
        stop_once_logged(tmp_path, *told)
        assert statuses(jobs) == [0, 0]
    assert [log_of(tmp_path).count(words) for words in told] == [1, 1], log_of(tmp_path)
    assert "The data of rank 1 brought it in" in log_of(tmp_path)


@exhaustive
@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize(
    ("source", "told"),
    [
        ("train(range(3), lambda step: 0.5 + rank)", "(values, at collective 1)"),
        ("train(range(3), bad_step=2)", "was NaN at its last launch only"),
    ],
)
def test_a_job_that_ends_at_once_is_judged_at_its_exit(tmp_path, source, told, is_shared):
    with training(tmp_path, source, "--abort-on", "nan", is_shared=is_shared) as jobs:
        assert statuses(jobs) == [0, 0]
        assert log_of(tmp_path).count(told) == 1, log_of(tmp_path)


@exhaustive
@pytest.mark.parametrize(
    ("asked", "source", "cause", "is_shared"),
    [
        ("values", "train(until_stopped(), lambda step: 0.5 + rank)", "values", False),
        ("values", "train(range(3), lambda step: 0.5 + rank)", "values", True),
        ("nan", "train(until_stopped(), bad_step=5)", "none", True),
    ],
)
def test_abort_on_ends_all_ranks_of_jax(tmp_path, asked, source, cause, is_shared):
    with training(tmp_path, source, "--abort-on", f"order,{asked}", is_shared=is_shared) as jobs:
        assert 0 not in statuses(jobs)
    assert log_of(tmp_path).count(f"ending the job, as --abort-on {asked} asks") == 1, log_of(tmp_path)
    if is_shared:
        report = allranks.load(tmp_path / "trace")
        assert (report.cause, f"as --abort-on {asked} asked" in str(report)) == (cause, True), str(report)


def test_abort_on_ends_a_job_of_mpi_after_its_verdict(tmp_path):
    source = MPI_LOOP.format("for _ in range(40): comm.Barrier()\n" + MPI_FAULTS["reductions"][1])
    with recorded(tmp_path, source, 2, "mpi", flags=["--abort-on", "mismatch"]) as jobs:
        assert 0 not in statuses(jobs)
    assert log_of(tmp_path).index("(mismatch, at collective 41)") < log_of(tmp_path).index("ending the job")
    report = allranks.load(tmp_path / "trace")
    assert [finding.cause for finding in report.findings] == ["mismatch"], str(report)
    assert "This came after call 40 of Barrier" in str(report)


@exhaustive
def test_a_hang_after_a_finding_is_mentioned_and_ended(tmp_path):
    source = MPI_LOOP.format(MPI_FAULTS["reductions"][1]) + "time.sleep(1000 * rank); comm.Barrier()"
    with recorded(tmp_path, source, 2, "mpi", flags=["--timeout", 1, "--abort"]) as jobs:
        stop_once_logged(tmp_path, "(mismatch")
        assert 0 not in statuses(jobs)
    told = "(mismatch", "the job now hangs, after the finding above: rank 0 has waited"
    assert [log_of(tmp_path).count(words) for words in told] == [1, 1], log_of(tmp_path)


@exhaustive
def test_abort_spares_a_job_that_works_on_quietly_after_a_message_of_another_type(tmp_path):
    source = MPI_SETUP + MPI_FAULTS["a message's type"][1] + "\ntime.sleep(10); comm.Barrier()"
    with recorded(tmp_path, source, 2, "mpi", flags=["--timeout", 1, "--abort"]) as jobs:
        assert statuses(jobs) == [0], log_of(tmp_path)
    assert log_of(tmp_path).count("(mismatch") == 1, log_of(tmp_path)


@exhaustive
@pytest.mark.parametrize("fault", MPI_FAULTS)
def test_the_silent_faults_of_mpi_are_told_while_the_job_runs_on(tmp_path, fault):
    cause, source = MPI_FAULTS[fault]
    with recorded(tmp_path, MPI_LOOP.format(source), 2, "mpi", flags=["--abort-on", "order"]) as jobs:
        stop_once_logged(tmp_path, f"({cause}")
        assert statuses(jobs) == [0]
    assert log_of(tmp_path).count("allranks: ") == 1, log_of(tmp_path)


@exhaustive
@pytest.mark.parametrize(
    ("source", "told"),
    [
        ("if rank: raise ValueError('bad record')\ntime.sleep(1)", "rank 1 raised ValueError: bad record  (error)"),
        ("comm.Recv(np.ones(2), 0) if rank else (r := comm.Isend(np.ones(2), 1))", "never waits for the request"),
    ],
)
def test_what_a_rank_of_mpi_ends_with_is_told(tmp_path, source, told):
    with recorded(tmp_path, MPI_SETUP + source, 2, "mpi") as jobs:
        statuses(jobs)
        assert log_of(tmp_path).count(told) == 1, log_of(tmp_path)


@exhaustive
def test_a_lone_process_with_two_devices_tells_of_its_nan(tmp_path):
    (tmp_path / "job.py").write_text(
        TRAINING + "for value in [1] * 5 + [np.inf] * 30: update(1.0, spread([value] * 2), 1.0)"
    )
    with launched(tmp_path, [[ALLRANKS, "record", "--out", "trace", "job.py"]], devices=2) as jobs:
        assert statuses(jobs) == [0]
        assert log_of(tmp_path).count("turned infinite at launch 6") == 1, log_of(tmp_path)


@exhaustive
def test_the_agents_of_a_healthy_job_compare_but_never_judge(tmp_path):
    with training(tmp_path, "train(until_stopped())") as jobs:
        eventually(lambda: len(list(tmp_path.glob("trace/*/.facts-*"))) >= 4)
        notice = max(tmp_path.glob("trace/*/.facts-*"), key=os.path.getsize)
        for _ in range(2):
            posted = notice.read_bytes()
            eventually(lambda posted=posted: notice.read_bytes() != posted)
        (tmp_path / "stop").touch()
        assert statuses(jobs) == [0, 0]
    assert ("allranks" in log_of(tmp_path), list(tmp_path.glob("trace/*/.judgements*"))) == (False, [])


@exhaustive
def test_rounding_is_not_told_and_hides_no_later_fault(tmp_path):
    source = "train(until_stopped(), lambda step: 0.3 + rank * (1e-7 + os.path.exists('diverge')))"
    with training(tmp_path, source) as jobs:
        eventually(lambda: list(tmp_path.glob("trace/*/.judgements-2")))
        assert "allranks" not in log_of(tmp_path)
        (tmp_path / "diverge").touch()
        stop_once_logged(tmp_path, "(values")
        assert statuses(jobs) == [0, 0]
