from functools import partial

import jax
import mpi4jax
from mpi4py import MPI

comm = MPI.COMM_WORLD


@partial(jax.jit, static_argnames="verbose")
def mean_energy(walkers, alpha, verbose=False):
    n_walkers = comm.allreduce(walkers.shape[0])  # HERE
    local_energy = alpha + walkers**2 * (0.5 - 2 * alpha**2)
    if verbose:
        jax.debug.print("local spread {}", local_energy.std())
    return mpi4jax.allreduce(local_energy.sum(), op=MPI.SUM, comm=comm) / n_walkers
