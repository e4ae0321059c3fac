# case: {"runtime": "mpi", "ranks": 3, "devices": 1, "needs": [], "plain": "wrong result", "cause": "mismatch", "culprits": [], "advice": "pass them as [buffer, counts]", "fixes": [["[everyone, MPI.DOUBLE]", "[everyone, comm.allgather(mine.size)]"]]}
"""Ranks hold 4, 2 and 0 particles and call Allgatherv without counts. mpi4py then assumes equal
parts of the receive buffer, which is not what the ranks send."""
import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
rank = comm.Get_rank()
mine = np.full((4 - 2 * rank, 2), rank + 1.0)
everyone = np.zeros((comm.allreduce(len(mine)), 2))
comm.Allgatherv([mine, MPI.DOUBLE], [everyone, MPI.DOUBLE])  # HERE
result, expected = everyone[:, 0], [1, 1, 1, 1, 2, 2]
