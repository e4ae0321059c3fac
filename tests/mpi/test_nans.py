"""`--nans` under MPI, on three real ranks. `bad` holds a NaN on rank 1 alone."""

import pytest

from tests.ranks import words

pytestmark = [pytest.mark.slow, pytest.mark.cluster(3, "mpi")]

SETUP = """
import array, dataclasses, types
from mpi4py.util import dtlib, pkl5
odd = np.nan if rank == 1 else 1.0
bad, out, each = np.array([1.0, 2.0, odd]), np.zeros(3), np.zeros(9)
padded = np.array([1.0, np.nan, 2.0, np.nan, 3.0, np.nan])
right, left = (rank + 1) % size, (rank - 1) % size
line = comm.Create_cart([size], periods=[False])
every_other = MPI.DOUBLE.Create_vector(3, 1, 2).Commit()
particle = np.dtype([("id", "i4"), ("mass", "f8")], align=True)
particle_type = dtlib.from_numpy_dtype(particle).Commit()
"""
JAX = "import jax, jax.numpy as jnp, mpi4jax\n"


@pytest.fixture
def ranks(ranks):
    ranks.healthy(SETUP)
    return ranks


SENT = [
    ("Allreduce", "comm.Allreduce(bad, out)"),
    ("Allreduce", "comm.Allreduce(MPI.IN_PLACE, recvbuf=bad.astype('F'))"),
    ("Ibcast", "comm.Ibcast(bad, root=1).Wait()"),
    ("Scatterv", "comm.Scatterv([np.tile(bad, 2), [1, 1, 1], [0, 1, 5], MPI.DOUBLE], out[:1], 1)"),
    ("Allgather", "comm.Allgather(MPI.IN_PLACE, np.array([1.0, odd, 1.0]))"),
    ("Sendrecv", "comm.Sendrecv([np.repeat(bad, 2), 1, every_other], right, recvbuf=out, source=left)"),
    ("Bcast", "comm.Bcast([np.array([(7, odd)], particle), particle_type], 1)"),
    ("Bcast", "comm.Bcast([bad, MPI.BYTE], 1)"),
    ("Allreduce_init", "MPI.Prequest.Startall([r := comm.Allreduce_init(bad, out)]); r.Wait()"),
    ("allreduce", "comm.allreduce(odd)"),
    ("gather", "comm.gather({'losses': [1, (np.float32(odd),)]})"),
    ("bcast", "pkl5.Intracomm(comm).bcast(types.SimpleNamespace(field=bad), root=1)"),
]


def test_the_rank_and_the_call_that_send_it_are_named(ranks):
    for call, source in SENT:
        report = ranks.run(f"comm.Barrier()\n{source}", nans=True)
        assert (report.cause, report.culprits, report.site.line) == ("nan", [1], 2), f"{source}\n{report}"
        assert report.summary == f"rank 1 sends a NaN, in {call}"
        assert not ranks.session.trouble()
    ranks.healthy("comm.Allreduce(bad, out)\nassert np.isnan(out[2])")


def test_what_is_not_sent_is_no_nan(ranks):
    source = """
comm.Bcast(np.full(3, np.nan if rank else 1.0))
comm.bcast(np.nan if rank else 1.0), comm.scatter([np.nan if rank else 1.0] * 3)
comm.Scatter(np.full(3, np.nan if rank else 1.0), out[:1])
comm.Allreduce([padded, 1], [np.full(3, np.nan), 1])
comm.Reduce(np.ones(3), np.full(3, np.nan), root=2)
comm.Sendrecv([padded, (1, 2), "d"], right, recvbuf=padded.copy(), source=left)
comm.Sendrecv([padded, 1, every_other], right, recvbuf=out, source=left)
comm.Alltoallv([padded, ([1, 1, 1], [0, 2, 4])], out)
comm.Alltoallw([padded, [1, 1, 1], [0, 16, 32], [MPI.DOUBLE] * 3], [out, [1, 1, 1], [0, 8, 16], [MPI.DOUBLE] * 3])
comm.Allgather(MPI.IN_PLACE, np.where(np.arange(3) == rank, 1.0, np.nan))
comm.Allgatherv(MPI.IN_PLACE, [np.where(np.arange(6) == 2 * rank, 1.0, np.nan), 1, 2, MPI.DOUBLE])
comm.Gather(np.ones(1) if rank else MPI.IN_PLACE, np.array([1.0, np.nan, np.nan]))
comm.Send(padded, MPI.PROC_NULL), comm.send(np.nan, dest=MPI.PROC_NULL)
line.Neighbor_alltoall(np.array([1.0 if rank else np.nan, 1.0 if rank < 2 else np.nan]), np.zeros(2))
comm.allgather((np.ma.masked_invalid(padded), array.array("d", [1.0]), "nan", np.full(2, -1), np.inf))
comm.Allreduce(np.full(3, np.inf), out, MPI.MIN)
later = np.full(3, np.nan)
requests = [comm.Send_init(later, right), comm.Recv_init(np.full(3, np.nan), left)]
later[:] = 1
MPI.Prequest.Startall(requests), MPI.Request.Waitall(requests)
"""
    assert ranks.healthy(source, nans=True).notes == []


@pytest.mark.parametrize("guard", [True, False])
def test_ranks_that_would_pass_it_on_are_not_blamed(ranks, guard):
    source = """u = np.ones(4)
for step in range(5):
    if (rank, step) == (2, 3):
        u[1:3] = np.nan
    comm.Sendrecv_replace(u, right, source=left)
comm.allreduce(u.sum())"""
    report = ranks.run(source, nans=True, guard=guard)
    assert (report.cause, report.culprits, report.site.line) == ("nan", [2], 5), str(report)
    assert "Of the 4 floats that rank 2 sends there, 2 are NaN, the first at position 1" in words(report)
    assert "sending call number 4" in words(report)


def test_peers_that_only_poll_are_stopped_too(ranks):
    report = ranks.run("if rank == 1: comm.send(odd, 0)\nwhile not comm.iprobe(): time.sleep(0.01)", nans=True)
    assert (report.cause, report.culprits) == ("nan", [1]), str(report)


def test_a_nan_that_a_reduction_makes_is_put_down_to_no_rank(ranks):
    source = "comm.Allreduce(np.full(3, [1.0, np.inf, -np.inf][rank]), out)\ncomm.Bcast(out)"
    report = ranks.run(source, nans=True)
    assert (report.cause, report.culprits, report.site.line) == ("nan", [], 1), str(report)
    assert "An infinity went in from ranks 1-2" in words(report)


def test_data_that_cannot_be_read_gets_a_note_and_wrong_arguments_their_own_error(ranks):
    ranks.healthy("request = comm.Allreduce_init(bad, out)")
    assert "--nans could not read" in ranks.healthy("request.Start(); request.Wait()", nans=True).notes[0]
    assert "not contiguous" in words(ranks.run("comm.Allreduce(padded[::2], out)", nans=True))


def test_without_the_flag_no_hook_is_left(ranks):
    ranks.healthy("before = MPI.Comm.Allreduce")
    ranks.healthy("assert MPI.Comm.Allreduce is not before", nans=True)
    ranks.healthy("assert MPI.Comm.Allreduce is before")


def test_inside_a_program_the_root_is_told_from_those_that_pass_it_on(ranks):
    source = """@jax.jit
def step(u):
    u = mpi4jax.allreduce(u, MPI.SUM, comm=comm)
    u = jnp.log(u * (-1 if rank == 2 else 1))
    u = mpi4jax.sendrecv(u, u, left, right, comm=comm)
    return mpi4jax.allreduce(u, MPI.SUM, comm=comm)
"""
    ranks.healthy(JAX + source + "assert np.isnan(step(jnp.ones(2))).all()")
    report = ranks.run("step(jnp.ones(2)).block_until_ready()", nans=True)
    assert (report.summary, report.site.line) == ("rank 2 sends a NaN, in Sendrecv", 6), str(report)


def test_a_program_that_only_sends_it_is_the_root(ranks):
    source = """if rank == 1: jax.jit(lambda u: mpi4jax.send(jnp.log(u), 0, comm=comm))(-jnp.ones(2))
if rank == 0: mpi4jax.recv(jnp.ones(2), 1, comm=comm).block_until_ready()"""
    report = ranks.run(JAX + source, nans=True)
    assert (report.cause, report.culprits, report.site.line) == ("nan", [1], 2), str(report)


def test_the_placeholders_of_mpi4jax_are_not_sent(ranks):
    source = """@jax.jit
def step(u):
    blank = jnp.full(2, jnp.nan)
    u = mpi4jax.bcast(blank if rank else u, 0, comm=comm)
    u = mpi4jax.sendrecv(u, blank, left, right, comm=comm)
    return jax.grad(lambda v: mpi4jax.allreduce(v * v, MPI.SUM, comm=comm).sum())(u)
assert step(jnp.ones(2)).tolist() == [2, 2]"""
    ranks.healthy(JAX + source, nans=True)
