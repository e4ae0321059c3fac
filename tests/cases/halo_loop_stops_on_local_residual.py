# case: {"runtime": "mpi", "ranks": 3, "devices": 1, "needs": ["mpi4jax"], "plain": "hang", "cause": "absent", "culprits": [1], "says": ["residual\\b.{0,60}0\\.125"], "never": ["use .?sendrecv"], "advice": "decide when to stop on a value that all ranks share", "fixes": [["residual < 0.15", "mpi4jax.allreduce(residual, op=MPI.MAX, comm=comm) < 0.15"]], "result": ["sweep", 6]}
"""Rank 1 converges early on its own residual and goes on to the final sum. Its neighbours wait in the exchange."""
import jax.numpy as jnp
import mpi4jax
from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.rank, comm.size
u = jnp.ones(4)
for sweep in range(10):
    u = mpi4jax.sendrecv(u, u, source=(rank - 1) % size, dest=(rank + 1) % size, comm=comm)  # HERE
    residual = 1 / (sweep + 1) / (2 if rank == 1 else 1)
    if residual < 0.15:  # HERE
        break  # HERE
print(mpi4jax.allreduce(u.sum(), op=MPI.SUM, comm=comm))  # HERE
