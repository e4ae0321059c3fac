"""Workloads for ranks of MPI, and some of plain Python. `serving.py` says what a workload is."""

import gc
import sys
import time

import jax
import mpi4jax
import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
other = 1 - comm.rank
sent, received = np.ones(1), np.ones(1)


def mpi_collectives(count):
    yield
    for _ in range(count):
        comm.Allreduce(sent, received)


def mpi_messages(count):
    yield
    for _ in range(count):
        comm.Sendrecv(sent, other, recvbuf=received, source=other)


def mpi_pickled_messages(count):
    yield
    for tag in range(count):
        comm.sendrecv({"step": tag}, other, tag, source=other, recvtag=tag)


def mpi_requests(count):
    yield
    for _ in range(count):
        MPI.Request.Waitall([comm.Irecv(received, other), comm.Isend(sent, other)])


def mpi_open_requests(count):
    rows = np.zeros((count, 1))
    gc.collect()  # or so many requests may set off a collection of all JAX's objects, which takes longer than they do
    yield
    receives = [comm.Irecv(row, other) for row in rows]
    sends = [comm.Isend(sent, other) for _ in rows]
    MPI.Request.Waitall(receives + sends)


def mpi_polls(count):
    yield
    for _ in range(count):
        comm.Iprobe()


def mpi_large_messages(megabytes):
    outgoing, incoming = np.ones((2, megabytes * 125_000))
    yield
    for _ in range(50):
        MPI.Request.Waitall([comm.Irecv(incoming, other), comm.Isend(outgoing, other)])


def mpi_communicators(count):
    yield
    for _ in range(count):
        copy = comm.Dup()
        copy.Barrier()
        copy.Free()


@jax.jit
def largest(x, count):
    return jax.lax.fori_loop(0, count, lambda _, x: mpi4jax.allreduce(x, MPI.MAX, comm=comm), x)


def mpi4jax_loop(count):
    largest(1.0, 1).block_until_ready()
    yield
    largest(1.0, count).block_until_ready()


def mpi4jax_launches(count):
    largest(1.0, 1).block_until_ready()
    yield
    for _ in range(count):
        largest(1.0, 1).block_until_ready()


def prints_to_stderr(count):
    yield
    for step in range(count):
        print(f"WARNING: sample {step} of rank {comm.rank} is too long", file=sys.stderr, flush=True)


def python_calls(count):
    def successor(number):
        return number + 1

    yield
    for number in range(count):
        successor(number)


def garbage(count):
    yield
    for _ in range(count):
        cycle = []
        cycle.append(cycle)


def idling(milliseconds):
    yield
    time.sleep(milliseconds / 1000)
