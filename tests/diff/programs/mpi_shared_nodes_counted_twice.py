# case: {"command": "diff", "runtime": "mpi", "ranks": 3, "devices": 1, "needs": [], "plain": "differs", "cause": ["differs"], "culprits": []}
# ruff: noqa: E501
"""Finite elements and conjugate gradients. Neighbours both hold the node between them, and both add it to a dot."""

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.rank, comm.size
ELEMENTS = 60
mine = ELEMENTS // size
nodes = np.arange(rank * mine, (rank + 1) * mine + 1) / ELEMENTS
left = rank - 1 if rank > 0 else MPI.PROC_NULL
right = rank + 1 if rank < size - 1 else MPI.PROC_NULL
conductivity = 1 + 0.5 * np.sin(6 * (nodes[1:] + nodes[:-1]))


def stiffness(u):
    flux = conductivity * np.diff(u) * ELEMENTS
    out = np.append(-flux, 0) + np.append(0, flux)
    from_left, from_right = np.zeros(1), np.zeros(1)
    comm.Sendrecv(out[-1:], right, recvbuf=from_left, source=left)
    comm.Sendrecv(out[:1], left, recvbuf=from_right, source=right)
    out[0] = out[0] + from_left[0] if rank > 0 else 0
    out[-1] = out[-1] + from_right[0] if rank < size - 1 else 0
    return out


def dot(a, b):
    return comm.allreduce(a @ b)  # HERE


load = nodes * (1 - nodes) / ELEMENTS
u, residual, direction = np.zeros_like(load), load.copy(), load.copy()
squared = dot(residual, residual)  # HERE
for _ in range(20):
    image = stiffness(direction)
    alpha = squared / dot(direction, image)
    u += alpha * direction
    residual -= alpha * image
    squared, previous = dot(residual, residual), squared
    direction = residual + squared / previous * direction
print("answer", comm.allreduce(u.max(), op=MPI.MAX))
