# case: {"runtime": "mpi", "ranks": 3, "devices": 1, "needs": [], "plain": "error", "cause": "error", "culprits": [0], "says": ["bad input file", "circle|cycle"], "advice": "Use sendrecv", "fixes": []}
"""Rank 0 raises, while ranks 1 and 2 wait for each other and not for rank 0."""
import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
halo = np.zeros(4)
if comm.rank == 0:
    raise ValueError("bad input file")  # HERE
comm.Recv(halo, source=3 - comm.rank)  # HERE
comm.Send(halo, dest=3 - comm.rank)
