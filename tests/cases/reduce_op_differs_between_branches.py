# case: {"runtime": "mpi", "ranks": 2, "devices": 1, "needs": [], "plain": "wrong result", "cause": "mismatch", "culprits": [], "advice": "the same reduction", "fixes": [["MPI.SUM", "MPI.MAX"]], "result": ["top", "2 * (comm.rank == 0)"]}
"""Root and worker each call Reduce once, in the two arms of one `if`, with different operations."""
import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
mine, top = np.array([comm.rank + 1.0]), np.zeros(1)
if comm.rank == 0:
    comm.Reduce(mine, top, op=MPI.SUM, root=0)  # HERE
    result, expected = top, [2.0]
else:
    comm.Reduce(mine, None, op=MPI.MAX, root=0)  # HERE
