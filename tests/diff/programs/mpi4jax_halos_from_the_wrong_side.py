# case: {"command": "diff", "runtime": "mpi", "ranks": 3, "devices": 1, "needs": ["mpi4jax"], "plain": "differs", "cause": ["differs"], "culprits": []}
# ruff: noqa: E501
"""Shallow water with mpi4jax. The height's halo travels the wrong way round, which one or two ranks cannot tell."""

import jax
import jax.numpy as jnp
import mpi4jax
import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
CELLS, COURANT = 96, 0.4
west, east = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
x = np.split(np.arange(CELLS) / CELLS, comm.size)[comm.rank]
height = jnp.asarray(1 + 0.1 * np.exp(-60 * (x - 0.3) ** 2), jnp.float32)
velocity = jnp.zeros_like(height)


@jax.jit
def advance(height, velocity):
    beyond = mpi4jax.sendrecv(height[:1], height[:1], source=west, dest=east, comm=comm)  # HERE
    velocity = velocity - COURANT * jnp.diff(jnp.concatenate([height, beyond]))
    flux = height * velocity
    behind = mpi4jax.sendrecv(flux[-1:], flux[-1:], source=west, dest=east, comm=comm)
    height = height - COURANT * jnp.diff(jnp.concatenate([behind, flux]))
    return height, velocity


@jax.jit
def energy(height, velocity):
    density = 0.5 * height * velocity**2 + 0.5 * (height - 1) ** 2
    return mpi4jax.allreduce(density.sum(), op=MPI.SUM, comm=comm)  # HERE


history = []
for step in range(13):
    if step % 4 == 0:
        history.append(float(energy(height, velocity)))  # HERE
    height, velocity = advance(height, velocity)
print("answer", history[-1])
