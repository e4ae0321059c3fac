"""Real ranks that are late by so much that no load on the machine hides it."""

import re
import textwrap

import pytest

import allranks
from tests.plugin import runs
from tests.ranks import ALLRANKS, MPI_SETUP, eventually
from tests.recording.jobs import launched, log_of, mpiexec, recorded
from tests.recording.test_speaking import statuses, training

pytest_plugins = ["pytester"]
pytestmark = pytest.mark.slow
exhaustive = pytest.mark.exhaustive

LOAD = "def load():\n    time.sleep(0.2 if rank == size - 1 else 0.02)\n"
CHAIN = """
for step in range({steps}):
    load()
    if rank < size - 1:
        {receive}
    if rank > 0:
        comm.ssend(step, dest=rank - 1)
"""
RECEIVES = {
    "blocking": "comm.recv(source=rank + 1)",
    "request": "request = comm.irecv(source=rank + 1); request.wait()",
    "polling": "while not comm.Iprobe(source=rank + 1): time.sleep(0.001)\n        comm.recv(source=rank + 1)",
}
# Large enough for JAX to launch it asynchronously.
STEP = "step = jax.jit(lambda x: jnp.tanh(jnp.ones((99, 99)) * x.sum()).sum())\n"


def assert_is_late_in_load(report, rank, steps):
    row = report.delays.iloc[0]
    assert (row["rank"], row["reason"]) == (rank, "waiting"), report.delays
    assert row["site"].endswith(":2")
    assert report.delays["seconds"].sum() == pytest.approx(0.18 * steps, rel=0.5)
    [note] = report.notes
    assert re.search(rf"rank {rank} held the job up .*\n.* load .* time.sleep\(.* waiting, not computing", note)


@pytest.mark.cluster(3, "mpi")
@pytest.mark.parametrize("receive", ["polling", *(pytest.param(r, marks=exhaustive) for r in ("blocking", "request"))])
def test_a_chain_in_a_cell_and_in_its_saved_trace(ranks, receive, tmp_path):
    report = ranks.healthy(LOAD + CHAIN.format(steps=13, receive=RECEIVES[receive]))
    assert_is_late_in_load(report, 2, 13)
    assert ranks.stored_report(tmp_path).notes == report.notes


@exhaustive
@pytest.mark.cluster(3, "mpi")
def test_mpi4jax(ranks):
    step = "import jax, mpi4jax\nstep = jax.jit(lambda x: mpi4jax.allreduce(x, MPI.SUM))\n"
    assert_is_late_in_load(ranks.healthy(f"{LOAD}{step}for _ in range(13):\n    load()\n    float(step(1.0))"), 2, 13)


@pytest.mark.cluster(3)
@pytest.mark.parametrize(
    ("call", "guard"),
    [
        ("float(step(x))", False),
        pytest.param("step(x).block_until_ready()", True, marks=exhaustive),
        pytest.param("step(x)", False, marks=exhaustive),
        pytest.param("step(x)", True, marks=exhaustive),
    ],
)
def test_a_slow_loader_before_a_launch(ranks, call, guard):
    report = ranks.healthy(f"{LOAD}{STEP}for _ in range(13):\n    load()\n    {call}", guard=guard)
    assert_is_late_in_load(report, 2, 13)


@exhaustive
@pytest.mark.cluster(3)
def test_peers_that_queue_all_their_launches_at_once(ranks):
    step = "jax.jit(lambda x: jax.lax.fori_loop(0, 4, lambda _, b: b @ b, jnp.eye(200) / x.sum()).sum())"
    loop = "for _ in range(20):\n    if rank == 2:\n        load()\n    y = step(x)\nfloat(y)"
    assert_is_late_in_load(ranks.healthy(f"{LOAD}step = {step}\n{loop}", guard=False), 2, 20)


@exhaustive
@pytest.mark.cluster(3)
@pytest.mark.parametrize(("width", "iterations"), [(256, 300), (2, 1_000_000)], ids=["in threads", "inline"])
def test_on_cpus_a_device_that_computes_longer(ranks, width, iterations):
    report = ranks.healthy(f"""
def solve(counts):
    block = jax.lax.fori_loop(0, counts[0].astype(int), lambda _, b: jnp.tanh(b @ b), jnp.eye({width}) * counts[0])
    return jax.lax.psum(block.sum(), "data")
step = jax.jit(jax.shard_map(solve, mesh=mesh, in_specs=P("data"), out_specs=P()))
counts = spread([{iterations} if rank == 1 else 1])
for _ in range(50):
    float(step(counts))
""")
    row = report.delays.iloc[0]
    assert (row["rank"], row["reason"]) == (1, "device"), report.delays


@pytest.mark.cluster(3)
def test_the_hook_on_reads_is_in_no_traceback(ranks):
    ranks.healthy(
        "import traceback\ngone = jnp.ones(2)\ngone.delete()\n"
        "try:\n    gone.block_until_ready()\n"
        "except RuntimeError as error:\n    depth = len(traceback.extract_tb(error.__traceback__))"
    )
    assert ranks.pull("depth") == 1


def test_the_note_reaches_the_log_of_a_job_that_simply_ends(tmp_path):
    source = MPI_SETUP + LOAD + CHAIN.format(steps=13, receive=RECEIVES["blocking"])
    with recorded(tmp_path, source, 2, "mpi") as jobs:
        assert statuses(jobs) == [0]
    [note] = allranks.load(tmp_path / "trace").notes
    assert note.startswith("rank 1 held the job up")
    assert log_of(tmp_path) == f"allranks: note: {note}\n"


@exhaustive
def test_without_a_shared_folder_the_note_is_told_once_while_the_job_runs(tmp_path):
    source = LOAD + "for _ in until_stopped():\n    load()\n    float(x.sum())"
    with training(tmp_path, source, is_shared=False) as jobs:
        eventually(lambda: "held the job up" in log_of(tmp_path))
        (tmp_path / "stop").touch()
        assert statuses(jobs) == [0, 0]
    assert log_of(tmp_path).count("allranks") == 1, log_of(tmp_path)
    assert re.search(r"note: rank 1 held the job up .*\n.* load .* time.sleep", log_of(tmp_path))


@exhaustive
def test_mpi_ranks_that_cannot_meet_leave_their_sums_in_the_log(tmp_path):
    (tmp_path / "job.py").write_text(MPI_SETUP + LOAD + CHAIN.format(steps=20, receive=RECEIVES["blocking"]))
    command = [*mpiexec(2), "sh", "-c", f"exec {ALLRANKS} record --out trace-$PMI_RANK job.py"]
    with launched(tmp_path, [command]) as jobs:
        assert statuses(jobs) == [0]
    report = allranks.load(tmp_path / "log")
    assert report.cause == "none"
    assert any(re.match(r"rank 1 held the job up .*\n.* load ", note) for note in report.notes), report


@exhaustive
def test_a_marked_test_that_passes_has_its_note_in_the_summary(pytester):
    body = textwrap.indent(MPI_SETUP + LOAD + CHAIN.format(steps=13, receive=RECEIVES["blocking"]), "    ")
    source = f"import pytest\n@pytest.mark.allranks(2, runtime='mpi')\ndef test_chain():{body}"
    (runs.prepare(pytester) / "test_slow.py").write_text(source)
    run = runs.run(pytester)
    assert run["chain"].outcome == "passed"
    assert re.search(r"test_chain: rank 1 held the job up .*\n.*load .* waiting", run.output), run.output
