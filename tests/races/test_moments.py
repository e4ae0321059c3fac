"""The calls at which a rank can be late, on real ranks whose schedule chooses every moment."""

import dataclasses
import re

import pytest

from allranks.cluster.output.screens import Silent
from allranks.cluster.script_jobs import script_job
from allranks.cluster.start.options import Options
from allranks.frontends.cli.commands.run.once import run_once
from allranks.protocol.checks import Checks
from tests.ranks import JAX_SETUP, MPI_SETUP

MAIN = """
from allranks.rank.probes.delays import moments
moments.DelaySchedule.seconds, moments.MOST_SECONDS_BEHIND = lambda *place: 0.051, 100
{setup}
folder = {folder!r}
with open({job!r}) as file:
    code = compile(file.read(), file.name, "exec")
exec(code)
"""
WORDS = {"after the call": "CALL", "before the send": "SEND", "before the file access": "FILE"}

JAX = """\
import pathlib, pickle
total = float(x.sum())  # CALL
total = float(x.sum()) + float(x.sum())  # CALL CALL
local = float(jnp.ones(3).sum())
multihost_utils.sync_global_devices("named")  # CALL
client.wait_at_barrier("plain", 60_000)  # CALL
client.key_value_set(f"key {rank}", "value")  # SEND
client.blocking_key_value_get("key 1", timeout_in_ms=60_000)  # CALL
path = pathlib.Path(folder, f"{rank}.npy")
np.save(path, local)  # FILE
assert path.exists() and os.path.isfile(path)  # FILE FILE
os.replace(path, f"{path}.old")  # FILE
import wave
assert pickle.loads(pickle.dumps((os.path.exists, pathlib.Path.is_dir))) == (os.path.exists, pathlib.Path.is_dir)
if (child := os.fork()) == 0:
    os._exit(os.path.exists(path))
assert os.waitpid(child, 0)[1] == 0
"""
MPI = """\
import jax, mpi4jax
data, other = np.ones(2), 1 - rank
comm.Allreduce(MPI.IN_PLACE, data)  # CALL
assert comm.bcast(rank) == 0  # CALL
comm.Barrier()  # CALL
assert comm.sendrecv(rank, other) == other  # SEND CALL
request = comm.Isend(data, other)  # SEND
comm.Recv(np.empty(2), other)  # CALL
request.Wait()  # CALL
requests = [comm.irecv(source=other), comm.isend(rank, other)]  # SEND
while not MPI.Request.testall(requests)[0]: pass  # CALL
MPI.Request.Waitall([comm.Ibarrier()])  # CALL
@jax.jit
def step(x):
    x = mpi4jax.allreduce(x, op=MPI.SUM, comm=comm)  # CALL
    return mpi4jax.sendrecv(x, x, other, other, comm=comm)  # SEND CALL
assert step(data).tolist() == [4, 4]  # CALL
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("runtime", "setup", "source"), [("jax", JAX_SETUP, JAX), ("mpi", MPI_SETUP, MPI)], ids=["jax", "mpi"]
)
def test_each_kind_of_call_is_a_moment(pool, tmp_path, runtime, setup, source):
    pool.close()
    (tmp_path / "job.py").write_text(source)
    (tmp_path / "main.py").write_text(MAIN.format(setup=setup, job=str(tmp_path / "job.py"), folder=str(tmp_path)))
    job = dataclasses.replace(script_job(str(tmp_path / "main.py"), []), seed=0, checks=Checks(timeout=60))
    outcome = run_once(Options(2, runtime, for_script=True), job, Silent(), None)
    assert outcome.report.cause == "none", str(outcome.report)
    delays = [delay for delay in outcome.delays if delay.frame and delay.frame.file.endswith("job.py")]
    marks = (re.findall("CALL|SEND|FILE", line.partition("#")[2]) for line in source.splitlines())
    expected = [(number, word) for number, words in enumerate(marks, 1) for word in words]
    assert sorted((delay.frame.line, WORDS[delay.moment]) for delay in delays) == sorted(expected)
