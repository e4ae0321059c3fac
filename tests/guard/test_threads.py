"""The guard never hangs a healthy program, whichever thread makes a collective and however its ranks wait."""

import os

import pytest

pytestmark = pytest.mark.slow

POOL = """
from concurrent.futures import ThreadPoolExecutor
worker = ThreadPoolExecutor(1)
def on(ranks, function):
    return worker.submit(function).result() if rank in ranks else function()
"""
TOTAL = {
    "jax": "summed = jax.jit(jnp.sum)\ndef total(): return float(summed(x))\ndef other(): return float(x.max())\n",
    "mpi": "def total(): return comm.allreduce(2 * rank + 2)\ndef other(): return comm.bcast(3, root=2)\n",
}
AWAIT_FILE = "import os\nwhile rank == 2 and not os.path.exists(signal_file): time.sleep(0.05)\n"


def runtimes(*in_ci):
    params = []
    for name in TOTAL:
        marks = [pytest.mark.cluster(3, name)]
        if name not in in_ci:
            marks.append(pytest.mark.exhaustive)
        params.append(pytest.param(name, marks=marks))
    return params


@pytest.fixture(params=runtimes("jax", "mpi"))
def runtime(request):
    return request.param


@pytest.fixture
def warm(ranks, runtime):
    """Ranks of each runtime in turn, which have made both calls before."""
    ranks.healthy(POOL + TOTAL[runtime] + "total(), other()")
    return ranks


@pytest.mark.parametrize("guard", [True, False])
def test_a_thread_may_answer_the_calls_that_its_peers_make_themselves(warm, guard):
    source = """
for threaded in ([0], [], [1, 2], [0, 1, 2], [0], []):
    assert on(threaded, total) == 12 and on(threaded, other) == 3
"""
    report = warm.healthy(source, guard=guard)
    assert report.notes == []
    assert "12 collectives" in report.summary


def test_a_fault_after_such_a_call_is_found_at_its_own_line(warm):
    report = warm.run("on([0], total)\ntotal()\nif rank == 1:\n    other()\ntotal()\ntotal()")
    assert (report.cause, report.culprits) == ("absent", [1])
    assert "at collective 3" in str(report)
    warm.healthy("assert on([1], total) == 12")


def test_a_threads_call_may_fall_into_different_cells_on_different_ranks(warm, tmp_path):
    warm.healthy(f"""
import os
begun = {str(tmp_path / "the next cell has begun")!r}
def late():
    while rank == 1 and not os.path.exists(begun):
        time.sleep(0.01)
    return other()
total()
pending = worker.submit(late)
time.sleep(0.3)
""")
    warm.healthy("open(begun, 'w').close()\nassert pending.result() == 3\nother(), total(), other()")


def test_equal_calls_from_the_threads_of_a_pool_get_a_note(warm):
    source = """
both_run, one_at_a_time = threading.Barrier(2), threading.Lock()
def task(_):
    both_run.wait()
    with one_at_a_time:
        return total()
list(ThreadPoolExecutor(2).map(task, range(2)))
"""
    [note] = warm.healthy(source).notes
    assert "Several threads issue the same" in note


@pytest.mark.parametrize("runtime", runtimes("mpi"))
def test_a_rank_may_make_its_calls_first_and_only_then_release_a_peer_through_a_file(warm, runtime, tmp_path):
    call = {"jax": "heavy(big)", "mpi": "comm.bcast(3, root=0)"}[runtime]
    if runtime == "jax":  # large, or the launch would not return before its peers have come
        warm.healthy("heavy = jax.jit(lambda x: jnp.sin(x).sum()); big = spread(np.ones(400_000)); float(heavy(big))")
    warm.healthy(f"signal_file = {str(tmp_path / 'go')!r}")
    source = f"{AWAIT_FILE}results = [{call} for _ in range(3)]\nif rank == 0: open(signal_file, 'w').close()"
    assert warm.healthy(source, timeout=6).notes == []
    warm.healthy("assert len({float(result) for result in results}) == 1")


@pytest.mark.cluster(3, "mpi")
@pytest.mark.exhaustive
def test_a_peer_may_leave_its_wait_for_the_file_to_a_pool(ranks, tmp_path):
    source = f"""{POOL}
import pathlib
pipe = pathlib.Path({str(tmp_path / "pipe")!r})
if rank == 2: worker.submit(pipe.read_text).result()
comm.bcast(3, root=0)
if rank == 0: pipe.write_text("go")
"""
    os.mkfifo(tmp_path / "pipe")
    assert ranks.healthy(source, timeout=6).notes == []


@pytest.mark.parametrize("runtime", runtimes("jax"))
def test_a_peer_that_waits_for_its_own_queue_is_blocked_and_all_stay_free(warm):
    report = warm.run("import queue\nif rank == 0: queue.Queue().get()\nother()", timeout=4)
    assert (report.cause, report.culprits, report.notes) == ("blocked", [0], [])
    assert warm.session.trouble() == ""


@pytest.mark.cluster(3, "mpi")
@pytest.mark.exhaustive
def test_a_root_that_was_let_through_still_waits_for_a_peer_that_never_comes(ranks):
    report = ranks.run("if rank == 2: time.sleep(600)\ncomm.bcast(1)", timeout=3)
    assert (report.cause, report.culprits, report.site.line) == ("blocked", [2], 1)


@pytest.mark.cluster(3, "mpi")
def test_the_pool_of_mpi4py_runs(ranks):
    ranks.healthy("""
from mpi4py.futures import MPICommExecutor
with MPICommExecutor(comm, root=0) as workers:
    if workers is not None:
        assert list(workers.map(abs, [-1, -2, -3])) == [1, 2, 3]
comm.Barrier()
""")
