# case: {"runtime": "mpi", "ranks": 3, "devices": 1, "needs": [], "plain": "ok", "cause": "none", "culprits": []}
"""Ranks send particles only to those that get some, and learn that the exchange is over from a non-blocking barrier.
All particles end on ranks 1-2, and rank 0 still takes part in the collective write, with nothing."""

import numpy as np
from migrate import migrate
from mpi4py import MPI


def dump(comm, x, name):
    file = MPI.File.Open(comm, name, MPI.MODE_WRONLY | MPI.MODE_CREATE)
    file.Write_at_all((comm.exscan(x.nbytes) or 0), x)
    file.Close()
    comm.Barrier()


def main():
    comm = MPI.COMM_WORLD
    x = comm.rank + np.random.default_rng(comm.rank).random(10 * (comm.rank + 1))
    for step in range(6):
        x = migrate(comm, x + 0.3 * (2.0 - x), tag=step)
    dump(comm, x, "particles.bin")
    saved = np.fromfile("particles.bin")
    assert saved.size == 60 and saved.min() > 1


if __name__ == "__main__":
    main()
