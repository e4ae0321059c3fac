# case: {"command": "diff", "runtime": "mpi", "ranks": 3, "devices": 1, "needs": [], "plain": "ok", "cause": ["none"], "culprits": []}
# ruff: noqa: E501
"""BiCGStab magnifies rounding, so late dot products and the counts may differ widely. The solutions agree."""

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
N, WIND = 20, 0.3
rows = np.array_split(np.arange(N), comm.size)[comm.rank]
above = comm.rank - 1 if comm.rank else MPI.PROC_NULL
below = comm.rank + 1 if comm.rank + 1 < comm.size else MPI.PROC_NULL


def convection_diffusion(u):
    p = np.pad(u, 1)
    comm.Sendrecv(p[-2], below, recvbuf=p[0], source=above)
    comm.Sendrecv(p[1], above, recvbuf=p[-1], source=below)
    return 4 * u - (1 + WIND) * p[:-2, 1:-1] - (1 - WIND) * p[2:, 1:-1] - p[1:-1, :-2] - p[1:-1, 2:]


def dot(a, b):
    return comm.allreduce(np.vdot(a, b))


source = np.random.default_rng(45).random((N, N))[rows]
u, r, p = np.zeros_like(source), source.copy(), source.copy()
rho = initial = dot(source, r)
iterations = 0
while dot(r, r) > 1e-22 * initial and iterations < 200:
    v = convection_diffusion(p)
    alpha = rho / dot(source, v)
    s = r - alpha * v
    t = convection_diffusion(s)
    omega = dot(t, s) / dot(t, t)
    u += alpha * p + omega * s
    r = s - omega * t
    rho, old = dot(source, r), rho
    p = r + (rho / old) * (alpha / omega) * (p - omega * v)
    iterations += 1
print("iterations", iterations)
print("answer", dot(u, u) ** 0.5)
