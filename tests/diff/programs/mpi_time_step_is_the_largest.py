# case: {"command": "diff", "runtime": "mpi", "ranks": 2, "devices": 1, "needs": [], "plain": "differs", "cause": ["differs"], "culprits": []}
# ruff: noqa: E501
"""Burgers' equation. The ranks agree on the largest of their stable time steps, where the smallest was meant."""

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
CELLS, CFL = 128, 0.3
dx = 1 / CELLS
x = np.array_split((np.arange(CELLS) + 0.5) * dx, comm.size)[comm.rank]
u = np.pad(1 + 0.4 * np.sin(2 * np.pi * x), 1)
before, after = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size


def fill_ghosts(u):
    comm.Sendrecv(u[-2:-1], after, recvbuf=u[:1], source=before)
    comm.Sendrecv(u[1:2], before, recvbuf=u[-1:], source=after)


def rusanov(u):
    speed = np.maximum(np.abs(u[1:]), np.abs(u[:-1]))
    return 0.25 * (u[1:] ** 2 + u[:-1] ** 2) - 0.5 * speed * np.diff(u)


time = 0.0
for step in range(40):
    fill_ghosts(u)
    if step % 10 == 0:
        mass = comm.allreduce(u[1:-1].sum() * dx)
    stable = CFL * dx / np.abs(u[1:-1]).max()
    dt = comm.allreduce(stable, op=MPI.MAX)  # HERE
    u[1:-1] -= dt / dx * np.diff(rusanov(u))
    time += dt
print("answer", time, mass)
