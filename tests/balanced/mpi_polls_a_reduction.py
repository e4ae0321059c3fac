# case: {"runtime": "mpi", "ranks": 2, "devices": 1, "needs": [], "plain": "ok", "cause": "none", "culprits": []}
"""Both ranks poll a non-blocking reduction between pieces of equal work."""

import time

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.Get_rank(), comm.Get_size()

mine, total = np.ones(8), np.empty(8)
for _ in range(60):
    request = comm.Iallreduce(mine, total)
    time.sleep(0.05)
    while not request.Test():
        time.sleep(0.0005)
