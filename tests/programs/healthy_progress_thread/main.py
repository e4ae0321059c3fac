# case: {"runtime": "mpi", "ranks": 3, "devices": 1, "needs": [], "plain": "ok", "cause": "none", "culprits": []}
"""A thread on rank 0 listens for progress notes on a duplicate communicator while the main threads reduce.
Ranks send different numbers of notes, at different steps, and each is received."""

import numpy as np
from mpi4py import MPI
from progress import Progress


def main(rounds=12, darts=2000):
    comm = MPI.COMM_WORLD
    rng = np.random.default_rng(comm.rank)
    hits = 0
    with Progress(comm) as progress:
        for done in range(rounds):
            hits += comm.allreduce(int((np.hypot(*rng.random((2, darts))) < 1).sum()))
            if done % (comm.rank + 1) == 0:
                progress.note(done)
    assert abs(4 * hits / (rounds * darts * comm.size) - np.pi) < 0.05
    assert comm.rank != 0 or len(progress.notes) == 12 + 6 + 4


if __name__ == "__main__":
    main()
