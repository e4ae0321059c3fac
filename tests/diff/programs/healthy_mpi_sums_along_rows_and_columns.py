# case: {"command": "diff", "runtime": "mpi", "ranks": 4, "devices": 1, "needs": [], "plain": "ok", "cause": ["none"], "culprits": []}
# ruff: noqa: E501
"""Power iteration on a grid of ranks. Sums along rows or columns give pieces of vectors, which one rank holds whole."""

import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
height, width = MPI.Compute_dims(world.size, 2)
row, column = divmod(world.rank, width)
along_row = world.Split(row, column)
along_column = world.Split(column, row)

rng = np.random.default_rng(47)
matrix = rng.normal(size=(48, 36)) + 0.4
block = np.split(np.split(matrix, height)[row], width, axis=1)[column]
right = np.split(rng.normal(size=36), width)[column]


def summed(comm, partial):
    total = np.empty_like(partial)
    comm.Allreduce(partial, total)
    return total


singular_value, change = 0.0, np.inf
while change > 1e-9:
    left = summed(along_row, block @ right)
    left /= np.sqrt(along_column.allreduce(left @ left))
    right = summed(along_column, block.T @ left)
    estimate = np.sqrt(along_row.allreduce(right @ right))
    right /= estimate
    change = world.allreduce(abs(estimate - singular_value), op=MPI.MAX)
    singular_value = estimate
print("answer", singular_value)
