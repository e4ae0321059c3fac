"""Healthy programs that run for far longer than the timeout give no finding and no false notice."""

import pytest

import allranks
from allranks.cluster.job import Job
from allranks.cluster.output.screens import Silent
from allranks.protocol.checks import Checks
from tests.ranks import JAX_SETUP, MPI_SETUP, has_waited, interrupt_when, sample
from tests.recording.jobs import log_of, recorded

pytestmark = pytest.mark.slow

TIMEOUT = 2
DURATION = 2.5 * TIMEOUT
# Rank 0's clock decides for all, so that each program lasts as long on any machine.
JAX_LOOP = f"""
big = spread(np.ones(200_000))
step = jax.jit(lambda v: jnp.sin(v) + v.mean())
donating = jax.jit(lambda v: jnp.sin(v) + v.mean(), donate_argnums=0)
jax.block_until_ready([step(big), donating(step(big))])
def passes():
    began = time.monotonic()
    while multihost_utils.broadcast_one_to_all(time.monotonic() - began < {DURATION}):
        yield
"""
FARM = f"""
began = time.monotonic()
if rank == 0:
    while time.monotonic() - began < {DURATION}:
        comm.send("task", 1), comm.recv(source=MPI.ANY_SOURCE)
    comm.send(None, 1)
while rank == 1 and comm.recv(source=0):
    time.sleep(0.2), comm.send("done", 0)
"""
PROGRAMS = {
    "results kept": ("jax", JAX_LOOP + "for _ in passes(): kept = [step(big).block_until_ready() for _ in range(50)]"),
    "results dropped": ("jax", JAX_LOOP + "for _ in passes():\n  for _ in range(200): step(big).block_until_ready()"),
    "a deep queue of donations": ("jax", JAX_LOOP + "for _ in passes():\n  for _ in range(1500): big = donating(big)"),
    "a worker thread": (
        "jax",
        JAX_LOOP + "def work():\n  for _ in passes(): [step(big).block_until_ready() for _ in range(50)]\n"
        "worker = threading.Thread(target=work); worker.start(); worker.join(); x.sum()",
    ),
    "an idle rank beside a pair's work": (
        "jax",
        "pair = NamedSharding(Mesh(np.array(jax.devices()[:2]), 'd'), P('d'))\n"
        "for _ in range(60 * (rank < 2)):\n"
        "  time.sleep(0.1), float(jax.make_array_from_process_local_data(pair, np.ones(1, 'f')).sum())\nx.sum()",
    ),
    "an idle worker at a barrier": ("mpi", FARM + "comm.Barrier()"),
    "an idle worker that waits for its stop message": (
        "mpi",
        FARM + "if rank == 0: comm.send(None, 2)\nif rank == 2: comm.recv(source=0)",
    ),
    "rings that wrap, beside an idle rank": (
        "mpi",
        f"""
pair, began, going = comm.Split(rank // 2), time.monotonic(), np.ones(1)
for step in range(10**9 * (rank < 2)):
    going[0] = step < 70_000 or time.monotonic() - began < {DURATION}
    pair.Bcast(going)
    if not going[0]:
        break
comm.Barrier()
""",
    ),
}


def sampled(*names):
    params = []
    for name, (runtime, _) in PROGRAMS.items():
        marks = [pytest.mark.cluster(3, runtime)]
        if name not in names:
            marks.append(pytest.mark.exhaustive)
        params.append(pytest.param(name, marks=marks))
    return params


class Notices(Silent):
    """Collects the live notices, without their last line of advice."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def update(self, notice):
        self.seen.update(notice.splitlines()[:-1])


@pytest.mark.parametrize("name", sampled("an idle worker at a barrier"))
def test_a_long_cell_runs_to_its_end(ranks, name):
    _, source = PROGRAMS[name]
    session, notices = ranks.session, Notices()
    session.start_cell(Job(source, "long", Checks(timeout=TIMEOUT)), notices)
    report = session.finish()
    assert report.cause == "none", str(report)
    assert [line for line in notices.seen if "The others are making progress" not in line] == []
    assert bool(notices.seen) == ("idle" in name)


@pytest.mark.cluster(3, "mpi")
def test_interrupt_gives_a_verdict_on_ranks_that_make_progress(ranks):
    ranks.submit(FARM.replace(str(DURATION), "600") + "comm.Barrier()", timeout=TIMEOUT)
    report = interrupt_when(ranks, has_waited(ranks, 3))
    assert report.cause == "blocked"
    assert "communicating elsewhere while" in report.summary


@pytest.mark.parametrize("poll", sample(["comm.Iprobe(0)", "request.Test()", "comm.Probe(0, tag=1)"], "request.Test()"))
@pytest.mark.cluster(3, "mpi")
def test_polling_is_not_progress(ranks, poll):
    report = ranks.run(
        "if rank == 0: comm.send('unread', 1, tag=1)\nif rank == 1: request = comm.Irecv(np.ones(1), 0, tag=2)\n"
        f"while rank == 1: {poll}, time.sleep(0.01)\ncomm.Barrier()",
        timeout=TIMEOUT,
    )
    assert (report.cause, report.culprits) == ("blocked", [1])


@pytest.mark.parametrize("name", sampled())
def test_abort_spares_a_long_recorded_job(name, tmp_path):
    runtime, source = PROGRAMS[name]
    setup = {"jax": JAX_SETUP, "mpi": MPI_SETUP}[runtime]
    with recorded(tmp_path, setup + source, 3, runtime, flags=["--timeout", TIMEOUT, "--abort"]) as jobs:
        assert [job.wait(120) for job in jobs] == [0] * len(jobs), log_of(tmp_path)
    assert "allranks:" not in log_of(tmp_path)
    assert allranks.load(tmp_path / "trace").cause == "none"
