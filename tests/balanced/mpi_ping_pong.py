# case: {"runtime": "mpi", "ranks": 2, "devices": 1, "needs": [], "plain": "ok", "cause": "none", "culprits": []}
"""A coupled pair takes turns by design, with equal shares."""

import time

from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.Get_rank(), comm.Get_size()

other = 1 - rank
for step in range(50):
    if rank == 0:
        time.sleep(0.03)
        comm.send(step, dest=other)
        comm.recv(source=other)
    else:
        comm.recv(source=other)
        time.sleep(0.03)
        comm.send(step, dest=other)
