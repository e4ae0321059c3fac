# case: {"runtime": "mpi", "ranks": 4, "devices": 1, "needs": [], "plain": "ok", "cause": "none", "culprits": [], "timeout": 4}
"""Two pairs run power iterations of very different length on their own communicators. The quick pair waits
about 13 s for the leaders' gather, while the slow pair keeps communicating."""

import time

import numpy as np
from mpi4py import MPI


class Member:
    def __init__(self, team, eigenvalues):
        self.team = team
        self.diagonal = np.array_split(np.array(eigenvalues), team.size)[team.rank]

    def dominant_eigenvalue(self, iterations):
        v = np.ones_like(self.diagonal)
        for _ in range(iterations):
            time.sleep(0.2)  # stands for the transport sweep
            v = self.diagonal * v
            norm = np.sqrt(self.team.allreduce(v @ v))
            v /= norm
        return norm


def main():
    world = MPI.COMM_WORLD
    colour = world.rank % 2
    team = world.Split(colour, world.rank)
    leaders = world.Split(0 if team.rank == 0 else MPI.UNDEFINED, world.rank)
    if colour == 0:
        k = Member(team, [0.1, 0.1, 0.2, 5.0]).dominant_eigenvalue(4)
    else:
        k = Member(team, [1.0, 1.5, 1.8, 2.0]).dominant_eigenvalue(68)
    table = leaders.allgather(k) if leaders != MPI.COMM_NULL else None
    table = team.bcast(table)
    assert np.allclose(table, [5.0, 2.0], atol=1e-3)


if __name__ == "__main__":
    main()
