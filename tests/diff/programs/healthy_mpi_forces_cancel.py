# case: {"command": "diff", "runtime": "mpi", "ranks": 4, "devices": 1, "needs": [], "plain": "ok", "cause": ["none"], "culprits": []}
# ruff: noqa: E501
"""Molecular dynamics in float32 with pairs dealt round the ranks. The total momentum is zero but for its rounding."""

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
DT = np.float32(0.004)
position = np.empty((27, 3), np.float32)
if comm.rank == 0:
    lattice = 1.12 * np.indices((3, 3, 3)).reshape(3, -1).T
    position[:] = lattice + 0.03 * np.random.default_rng(46).normal(size=(27, 3))
comm.Bcast(position)
velocity = np.zeros_like(position)
first, second = (index[comm.rank :: comm.size] for index in np.triu_indices(27, 1))
owned = slice(comm.rank, None, comm.size)


def lennard_jones(position):
    separation = position[first] - position[second]
    inverse = 1 / np.sum(separation**2, axis=1)
    pair = (24 * inverse**4 * (2 * inverse**3 - 1))[:, None] * separation
    force = np.zeros_like(position)
    np.add.at(force, first, pair)
    np.subtract.at(force, second, pair)
    comm.Allreduce(MPI.IN_PLACE, force)
    return force, np.sum(4 * inverse**3 * (inverse**3 - 1))


force, potential = lennard_jones(position)
for step in range(41):
    velocity += DT / 2 * force
    position += DT * velocity
    force, potential = lennard_jones(position)
    velocity += DT / 2 * force
    if step % 10 == 0:
        momentum = comm.allreduce(velocity[owned].sum(axis=0))
        energy = comm.allreduce(float(potential + 0.5 * np.sum(velocity[owned] ** 2)))
        assert np.abs(momentum).max() < 1e-3
print("answer", energy)
