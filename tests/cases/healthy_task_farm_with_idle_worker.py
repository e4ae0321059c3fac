# case: {"runtime": "mpi", "ranks": 3, "devices": 1, "needs": [], "plain": "ok", "cause": "none", "culprits": [], "timeout": 3}
"""Rank 0 hands out tasks. One worker has none left and waits at the barrier, while the other two exchange ten
messages a second."""
import time

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.Get_rank(), comm.Get_size()

if rank == 0:
    comm.send(None, dest=2)
    for task in range(40):
        comm.send(task, dest=1)
        comm.recv(source=MPI.ANY_SOURCE)
    comm.send(None, dest=1)
else:
    while (task := comm.recv(source=0)) is not None:
        time.sleep(0.2)
        comm.send(task, dest=0)
comm.Barrier()
result, expected = True, True
