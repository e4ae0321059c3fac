# case: {"runtime": "mpi", "ranks": 3, "devices": 1, "needs": ["mpi4jax"], "plain": "hang", "cause": "mismatch", "culprits": [], "says": ["send.{0,40}to (rank )?2"], "never": ["use .?sendrecv"], "advice": "on opposite sides", "fixes": [["source=right", "source=(rank - 1) % size"]], "result": ["right", "(rank + 1) % 3"]}
"""Each rank sends to the right and also receives from the right, so no message is the one awaited."""
import jax.numpy as jnp
import mpi4jax
from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.rank, comm.size
right = (rank + 1) % size
print(mpi4jax.sendrecv(jnp.ones(4), jnp.ones(4), source=right, dest=right, comm=comm))  # HERE
