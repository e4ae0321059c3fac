# case: {"runtime": "mpi", "ranks": 3, "devices": 1, "needs": [], "plain": "hang", "cause": "absent", "culprits": [2], "says": ["res_norm"], "fix": ["krylov.py", "np.linalg.norm(r)", "np.sqrt(rr_new)"]}
"""Conjugate gradients tests the norm of the local residual. Rank 2 is far from the source, so its piece
is still zero after one iteration and it leaves the solver alone."""

import numpy as np
from krylov import Laplacian, conjugate_gradient
from mpi4py import MPI


def main(n_local=8):
    comm = MPI.COMM_WORLD
    cells = np.arange(n_local) + comm.rank * n_local
    source = np.where(cells < 12, 1.0, 0.0)
    potential = conjugate_gradient(Laplacian(comm), source, comm)
    peak = comm.reduce(potential.max(), op=MPI.MAX)  # HERE
    if comm.rank == 0:
        print("peak potential", peak)


if __name__ == "__main__":
    main()
