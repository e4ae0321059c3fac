# case: {"runtime": "mpi", "ranks": 2}
"""Modelled on a shallow-water model that exchanges halos with mpi4jax inside a jitted time loop."""

import jax
import jax.numpy as jnp
import mpi4jax
import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD.Clone()
rank, size = comm.rank, comm.size
left, right, CELLS, DT = (rank - 1) % size, (rank + 1) % size, 8, 0.2


def step(_, state):
    h, u = state
    ghost = mpi4jax.sendrecv(h[:1], h[:1], source=right, dest=left, comm=comm)
    u = u - DT * (jnp.concatenate([h[1:], ghost]) - h)
    ghost = mpi4jax.sendrecv(u[-1:], u[-1:], source=left, dest=right, comm=comm)
    return h - DT * (u - jnp.concatenate([ghost, u[:-1]])), u


@jax.jit
def advance(state):
    state = jax.lax.fori_loop(0, 5, step, state)
    return state, mpi4jax.allreduce(state[0].sum(), op=MPI.SUM, comm=comm)


h = 1 + np.exp(-((np.arange(CELLS * size, dtype=np.float32) - 5) ** 2) / 4)
state = (jnp.asarray(h[rank * CELLS : (rank + 1) * CELLS]), jnp.zeros(CELLS))
for _ in range(3):
    state, mass = advance(state)
    assert np.isclose(mass, h.sum(), rtol=1e-5)
pieces = MPI.COMM_WORLD.gather(np.asarray(state[0]))
if rank == 0:
    u = np.zeros_like(h)
    for _ in range(15):
        u = u - DT * (np.roll(h, -1) - h)
        h = h - DT * (u - np.roll(u, 1))
    np.testing.assert_allclose(np.concatenate(pieces), h, rtol=1e-4)
print(f"rank {rank} answer {float(state[0].max()):.4g}\n", end="")
