import jax
import mpi4jax
import numpy as np
from mpi4py import MPI


class Tile:
    def __init__(self, cart, extent):
        self.extent = extent
        self.lines = [cart.Sub([True, False]), cart.Sub([False, True])]
        self.global_sum = jax.jit(self._global_sum)

    def _global_sum(self, field):
        total = field.sum()
        for axis in np.argsort(self.extent)[::-1]:
            total = mpi4jax.allreduce(total, op=MPI.SUM, comm=self.lines[axis])  # HERE
        return total
