# case: {"runtime": "mpi", "ranks": 2}
"""Modelled on a variational optimiser: per-rank samples, mpi4jax reductions and a preconditioned update."""

import jax
import jax.numpy as jnp
import mpi4jax
import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
xla_comm = comm.Dup()
rank = comm.rank
rng = np.random.default_rng(comm.bcast(11 if rank == 0 else None) + rank)


def global_mean(x):
    return mpi4jax.allreduce(x.mean(axis=0), op=MPI.SUM, comm=xla_comm) / comm.size


@jax.jit
def natural_gradient_step(alpha, noise):
    x = noise / jnp.sqrt(4 * alpha)
    local_energy = (alpha + x**2 * (0.5 - 2 * alpha**2)).sum(axis=1)
    score = jax.vmap(jax.grad(lambda a, x: -(a * x**2).sum()), (None, 0))(alpha, x)
    energy = global_mean(local_energy)
    score = score - global_mean(score)
    force = global_mean(score * (local_energy - energy)[:, None])
    metric = global_mean(score[:, :, None] * score[:, None, :]) + 1e-3 * jnp.eye(2)
    return alpha - 0.15 * force / jnp.diag(metric), energy


alpha = mpi4jax.bcast(jnp.asarray(rng.uniform(0.7, 1.0, 2), jnp.float32), root=0, comm=xla_comm)
for iteration in range(15):
    alpha, energy = natural_gradient_step(alpha, rng.standard_normal((128, 2), np.float32))
    if rank == 0 and iteration % 5 == 0:
        print(f"iteration {iteration} energy {float(energy):.3f}")
everyone = np.asarray(mpi4jax.allgather(alpha, comm=xla_comm))
np.testing.assert_allclose(everyone, 0.5, atol=0.02)
comm.Barrier()
print(f"rank {rank} answer {float(energy):.4g}\n", end="")
