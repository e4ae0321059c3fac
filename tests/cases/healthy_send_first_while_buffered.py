# case: {"runtime": "mpi", "ranks": 3, "devices": 1, "needs": [], "plain": "ok", "cause": "none", "culprits": [], "says": ["buffer"]}
"""All ranks send before they receive. That works at this size only, which deserves a note."""
import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.rank, comm.size
halo = np.zeros(4)
comm.Send(np.full(4, 1.0), dest=(rank + 1) % size)
comm.Recv(halo, source=(rank - 1) % size)
result, expected = halo.sum(), 4.0
