# case: {"runtime": "mpi", "ranks": 3, "devices": 1, "needs": [], "plain": "ok", "cause": "none", "culprits": []}
"""Rank 2 waits for the fields that the others send it every fifth step."""

import time

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.Get_rank(), comm.Get_size()

is_server = rank == size - 1
workers = comm.Split(int(is_server))
field = np.ones(1000)
for step in range(60):
    if not is_server:
        time.sleep(0.05)
        workers.allreduce(step)
    if step % 5 == 4 and is_server:
        for source in range(size - 1):
            comm.Recv(field, source)
        time.sleep(0.03)
    elif step % 5 == 4:
        comm.Send(field, size - 1)
workers.Free()
