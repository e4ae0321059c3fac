"""The import below starts MPI in the pytest process too."""

import os

import pytest
from mpi4py import MPI

pytestmark = pytest.mark.allranks(runtime="mpi")
comm = MPI.COMM_WORLD
three = pytest.mark.allranks(3)


@three
def test_absent():
    token, rank = os.environ["A_TOKEN"], comm.rank
    if token and rank != 2:
        comm.Barrier()  # absent


@three
def test_assertion():
    assert comm.rank == 0
    comm.allreduce(1)


@pytest.mark.allranks(3, expect="absent")
def test_unreceived():
    if comm.rank == 0:
        comm.send("stale", dest=1)


@three
@pytest.mark.parametrize("names", [list(set("abcdefgh"))])
def test_parameters_from_a_set(names):
    assert comm.allgather(names) == [names] * 3


@three
@pytest.mark.parametrize(("noise", "same"), [([os.urandom(8)], {"op": MPI.SUM, "f": lambda: 0})])
def test_random_parameters(noise, same):
    pass


@pytest.mark.allranks(n=2)
@pytest.mark.parametrize("size", [pytest.param(3, marks=three)])
def test_after(size):
    assert comm.allreduce(1) == size
    received = comm.sendrecv(comm.rank, (comm.rank + 1) % size)
    assert received == (comm.rank - 1) % size
