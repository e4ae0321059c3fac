# case: {"runtime": "mpi", "ranks": 2, "devices": 1, "needs": [], "plain": "ok", "cause": "none", "culprits": []}
"""Nothing but communication, so that the rings wrap."""

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.Get_rank(), comm.Get_size()

mine, total = np.ones(4), np.empty(4)
for _ in range(400_000):
    comm.Allreduce(mine, total)
