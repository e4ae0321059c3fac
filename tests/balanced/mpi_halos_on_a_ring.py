# case: {"runtime": "mpi", "ranks": 4, "devices": 1, "needs": [], "plain": "ok", "cause": "none", "culprits": []}
"""Non-blocking halos overlap with the interior, and a residual is reduced now and then."""

import time

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.Get_rank(), comm.Get_size()

left, right = (rank - 1) % size, (rank + 1) % size
edge, halos = np.ones(100), np.empty((2, 100))
for step in range(50):
    requests = [comm.Irecv(halos[0], left, 1), comm.Irecv(halos[1], right, 2)]
    requests += [comm.Isend(edge, right, 1), comm.Isend(edge, left, 2)]
    time.sleep(0.06)
    MPI.Request.Waitall(requests)
    if step % 10 == 9:
        comm.allreduce(halos.sum())
