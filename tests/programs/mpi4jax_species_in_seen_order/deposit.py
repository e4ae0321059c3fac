import jax
import mpi4jax
from mpi4py import MPI


class Depositor:
    def __init__(self, comm, kinds):
        self.comm = comm
        self.species = list(dict.fromkeys(kinds))
        self.total = jax.jit(self._total)

    def _total(self, grids):
        summed = {}
        for name in self.species:
            summed[name] = mpi4jax.allreduce(grids[name], op=MPI.SUM, comm=self.comm)  # HERE
        return summed
