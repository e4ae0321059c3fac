# case: {"runtime": "mpi", "ranks": 3, "devices": 1, "needs": [], "plain": "wrong result", "cause": "order", "culprits": [2], "advice": "Issue all collectives from one thread", "fixes": [["pool.map(", "map("]]}
"""A pool reduces two metrics side by side. On rank 2 the second is ready first, so a sum meets a maximum."""
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD


def metric(index):
    time.sleep(index != (comm.rank == 2))
    total = np.zeros(1)
    comm.Allreduce(np.full(1, 1.0 + comm.rank), total, [MPI.SUM, MPI.MAX][index])  # HERE
    return total[0]


with ThreadPoolExecutor(2) as pool:
    result, expected = list(pool.map(metric, range(2))), [6, 3]
