# case: {"runtime": "mpi", "ranks": 3, "devices": 1, "needs": [], "plain": "ok", "cause": "none", "culprits": []}
"""Rank 0 hands out tasks of uneven length, and otherwise waits by design."""

import time

from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.Get_rank(), comm.Get_size()

if rank == 0:
    status = MPI.Status()
    for task in [*range(120), *[None] * (size - 1)]:
        comm.recv(source=MPI.ANY_SOURCE, status=status)
        comm.send(task, dest=status.Get_source())
else:
    comm.send(None, dest=0)
    while (task := comm.recv(source=0)) is not None:
        time.sleep(0.02 + 0.01 * (task % 7))
        comm.send(task, dest=0)
