# case: {"command": "diff", "runtime": "mpi", "ranks": 4, "devices": 1, "needs": [], "plain": "differs", "cause": ["differs"], "culprits": []}
# ruff: noqa: E501
"""A nine-point stencil on a grid of ranks. The corners of the halo wrap onto the block itself, not its neighbours."""

import numpy as np
from mpi4py import MPI

N = 24
dims = MPI.Compute_dims(MPI.COMM_WORLD.size, 2)
cart = MPI.COMM_WORLD.Create_cart(dims, periods=[True, True])
row, column = cart.Get_coords(cart.rank)
height, width = N // dims[0], N // dims[1]
whole = 0.3 * np.random.default_rng(27).normal(size=(N, N))
phase = whole[row * height : (row + 1) * height, column * width : (column + 1) * width].copy()


def with_ghosts(block):
    padded = np.pad(block, 1, mode="wrap")  # HERE
    north, south = cart.Shift(0, 1)
    west, east = cart.Shift(1, 1)
    padded[0, 1:-1] = cart.sendrecv(block[-1], south, source=north)
    padded[-1, 1:-1] = cart.sendrecv(block[0], north, source=south)
    padded[1:-1, 0] = cart.sendrecv(block[:, -1], east, source=west)
    padded[1:-1, -1] = cart.sendrecv(block[:, 0], west, source=east)
    return padded


def laplacian(p):
    sides = p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:]
    corners = p[:-2, :-2] + p[:-2, 2:] + p[2:, :-2] + p[2:, 2:]
    return (4 * sides + corners - 20 * p[1:-1, 1:-1]) / 6


moments = np.empty(2)
for step in range(30):
    if step % 5 == 0:
        local = np.array([np.sum(phase**2), np.sum(phase**4)]) / N**2
        cart.Allreduce(local, moments, op=MPI.SUM)  # HERE
    phase += 0.1 * (laplacian(with_ghosts(phase)) + phase - phase**3)
print("answer", 1 - moments[1] / (3 * moments[0] ** 2))
