# case: {"runtime": "mpi", "ranks": 4, "devices": 1, "needs": [], "plain": "ok", "cause": "none", "culprits": []}
"""Four stages of equal length. The later ones wait only while the pipeline fills."""

import time

from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.Get_rank(), comm.Get_size()

for item in range(100):
    if rank > 0:
        comm.recv(source=rank - 1)
    time.sleep(0.03)
    if rank < size - 1:
        comm.ssend(item, dest=rank + 1)
