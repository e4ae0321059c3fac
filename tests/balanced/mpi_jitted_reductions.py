# case: {"runtime": "mpi", "ranks": 2, "devices": 1, "needs": ["mpi4jax"], "plain": "ok", "cause": "none", "culprits": []}
"""mpi4jax in a jitted step, after an equal wait on the host, with a buffer that is dropped at each step."""

import time

import jax
import jax.numpy as jnp
import mpi4jax
import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.Get_rank(), comm.Get_size()

step = jax.jit(lambda x: mpi4jax.allreduce(jnp.tanh(x), op=MPI.SUM, comm=comm))
x = jnp.ones(1000)
for number in range(60):
    scratch = np.full(2_000_000, number, np.float32)
    time.sleep(0.05)
    x = step(x).block_until_ready()
