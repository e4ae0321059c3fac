# case: {"runtime": "mpi", "ranks": 4, "devices": 1, "needs": [], "plain": "ok", "cause": "none", "culprits": []}
"""Two models that never meet, of which one has longer steps."""

import time

from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.Get_rank(), comm.Get_size()

model = comm.Split(rank // 2)
seconds, steps = (0.1, 30) if rank < 2 else (0.04, 75)
for step in range(steps):
    time.sleep(seconds)
    model.allreduce(step)
model.Free()
