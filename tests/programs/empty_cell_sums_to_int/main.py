# case: {"runtime": "mpi", "ranks": 4, "devices": 1, "needs": [], "plain": "wrong result", "cause": "mismatch", "culprits": [1], "says": ["s64|int64|MPI_LONG", "f64|float64|MPI_DOUBLE"], "fix": ["particles.py", "for p in self.particles)])", "for p in self.particles)], dtype=float)"]}
"""After the second migration rank 1 owns no particle, and Python's sum of nothing is the integer 0.
It then reduces int64 where the others reduce float64."""

from mpi4py import MPI
from particles import Particle, Slab


def main():
    comm = MPI.COMM_WORLD
    speed = 0.3 if comm.rank == 1 else 0.05
    slab = Slab(comm, [Particle(comm.rank + x, speed, 1.5) for x in (0.5, 0.6)])
    for _ in range(3):
        slab.drift()
        charge = slab.total_charge()  # HERE
    return charge


if __name__ == "__main__":
    result, expected = main(), 12.0
    print("total charge:", result)
