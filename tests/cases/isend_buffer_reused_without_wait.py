# case: {"runtime": "mpi", "ranks": 3, "devices": 1, "needs": [], "plain": "wrong result", "cause": "values", "culprits": [0], "advice": "call its Wait", "fixes": [["tag=3)\nelse", "tag=3).Wait()\nelse"]], "result": ["block.mean()", "rank or 2"]}
"""Rank 0 fills one buffer for each worker in turn and drops the requests of Isend. Large messages
are read only when the receiver comes, so worker 1 gets the block meant for worker 2."""
import time

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.Get_rank(), comm.Get_size()
block = np.zeros(500_000)
if rank == 0:
    for worker in range(1, size):
        block[:] = worker  # HERE
        comm.Isend(block, dest=worker, tag=3)  # HERE
else:
    time.sleep(1)
    comm.Recv(block, source=0, tag=3)
    result, expected = block.mean(), rank
comm.Barrier()
