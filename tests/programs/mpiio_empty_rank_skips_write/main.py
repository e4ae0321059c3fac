# case: {"runtime": "mpi", "ranks": 4, "devices": 1, "needs": [], "plain": "hang", "cause": "absent", "culprits": [3], "says": ["n_halos", "Write_at_all"], "fix": ["catalogue.py", "if n_halos > 0:", "if n_halos >= 0:"]}
"""Rank 3 finds no halo in the second snapshot and skips the collective write. It goes on to close the file
while the others wait in Write_at_all."""

import numpy as np
from catalogue import CatalogueWriter
from mpi4py import MPI


def find_halos(slab, snapshot):
    masses = np.linspace(1.0, 10.0 - 2 * slab, 16)
    return masses[masses > 3.0 + 2 * snapshot]


def main():
    comm = MPI.COMM_WORLD
    for snapshot in range(2):
        with CatalogueWriter(comm, f"halos_{snapshot:03d}.bin") as writer:  # HERE
            writer.append(find_halos(comm.rank, snapshot))  # HERE


if __name__ == "__main__":
    main()
