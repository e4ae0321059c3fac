# case: {"runtime": "mpi", "ranks": 3, "devices": 1, "needs": ["mpi4jax"], "plain": "ok", "cause": "none", "culprits": []}
"""Ranks hold different numbers of rows and so compile different programs, with a CG while_loop around an allreduce.
Rank 1 gets more rows in the second fit and recompiles alone. What is communicated has one shape everywhere."""

import numpy as np
from mpi4py import MPI
from ridge import solve_normal_equations

ROWS = [(10, 14, 21), (10, 30, 21)]


def main():
    comm = MPI.COMM_WORLD
    truth = comm.bcast(np.arange(1, 6, dtype=np.float32) if comm.rank == 0 else None)
    rng = np.random.default_rng(comm.rank)
    fits = []
    for rows in ROWS:
        design = rng.normal(size=(rows[comm.rank], 5)).astype(np.float32)
        fits.append(np.asarray(solve_normal_equations(design, design @ truth)))
    assert np.allclose(fits, truth, atol=1e-2)


if __name__ == "__main__":
    main()
