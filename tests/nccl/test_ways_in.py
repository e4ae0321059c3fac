"""Real ranks on CPUs hang inside a program, while the stand-in for NCCL's service runs in each of them."""

from pathlib import Path

import pytest

import allranks
from allranks.diagnosis.verdict import diagnose
from allranks.readers.stacks import watching
from allranks.readers.stacks.discovery import Tree
from allranks.readers.stacks.reader import as_cell
from tests.peek import jobs as plain
from tests.ranks import JAX_SETUP, eventually, free_address
from tests.recording.jobs import log_of, recorded

pytestmark = pytest.mark.slow

HANG = f"""
import os, sys, threading
sys.path.insert(0, {str(Path(__file__).parent)!r})
import service
pids = multihost_utils.process_allgather(np.array(os.getpid())).tolist()
service.serve("2.30", list(zip(pids, [41, 40])))

def hold(x):
    if rank == 1:
        threading.Event().wait()
    return x

@jax.jit
@jax.shard_map(mesh=mesh, in_specs=P(mesh.axis_names[0]), out_specs=P(), check_vma=False)
def step(x):
    return jax.lax.psum(jax.pure_callback(hold, jax.ShapeDtypeStruct(x.shape, x.dtype), x), mesh.axis_names[0])

open(f"hangs-{{rank}}", "w").close()
step(x).block_until_ready()
"""
FINDING = "rank 1 (GPU 1) never launched NCCL's AllReduce 41"


@pytest.fixture
def address():
    return free_address()


def test_a_recorded_job_has_the_counts_in_its_log_and_in_its_trace(tmp_path, address):
    script = f"\nimport os\nos.environ['NCCL_RAS_ADDR'] = {address!r}\n{JAX_SETUP}{HANG}"  # unseen from outside
    with recorded(tmp_path, script, 2, flags=["--timeout", 2]):
        eventually(lambda: "(runtime" in log_of(tmp_path))
    log = log_of(tmp_path)
    assert log.count("(runtime") == log.count(FINDING) == 1, log
    report = allranks.load(tmp_path / "trace")
    assert (report.culprits, FINDING in report.summary) == ([1], True)


@pytest.mark.exhaustive
def test_a_cell_has_them_too(pool, tmp_path, address):
    ranks = pool.get(2, env={"NCCL_RAS_ADDR": address}, setup=f"{JAX_SETUP}\nos.chdir({str(tmp_path)!r})")
    report = ranks.run(HANG, timeout=2)
    assert (report.cause, report.culprits, FINDING in report.summary) == ("runtime", [1], True), str(report)
    assert ranks.stored_report(tmp_path / "saved").summary == report.summary


@pytest.mark.exhaustive
def test_so_has_peek(tmp_path, address):
    plain.write(tmp_path, "jax", HANG)
    with plain.running(tmp_path, plain.commands("jax", 2), 2, NCCL_RAS_ADDR=address) as pids:
        eventually(lambda: len(list(tmp_path.glob("hangs-*"))) == 2)
        plain.wait_until_still(pids)
        verdict = diagnose(as_cell("a job", watching.watch(Tree().named_ranks(pids), 2)))
    assert verdict.findings[0].culprits == (1,)  # on CPUs, its stack shows the callback too
    assert "AllReduce among 2 GPUs: 40 on rank 1 (GPU 1); 41 on rank 0 (GPU 0)" in "\n".join(verdict.notes)
