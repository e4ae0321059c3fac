# case: {"runtime": "mpi", "ranks": 3, "devices": 1, "needs": [], "plain": "ok", "cause": "none", "culprits": []}
"""Rank 0 computes nothing, and only collects the others' results."""

import time

from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.Get_rank(), comm.Get_size()

for step in range(60):
    if rank > 0:
        time.sleep(0.05)
    results = comm.gather(step, root=0)
    comm.bcast(results, root=0)
