import numpy as np
from mpi4py import MPI


class Domain:
    def __init__(self, comm):
        self.comm = comm
        self.rho, self.heat = np.ones(10), np.full(10, 300.0)
        self.mass, self.energy = np.zeros(1), np.zeros(1)

    def cool(self):
        self.heat *= 0.9

    def post_mass(self):
        self.mass[0] = self.rho.sum()
        return self.comm.Iallreduce(MPI.IN_PLACE, self.mass)  # HERE

    def post_energy(self):
        self.energy[0] = self.rho @ self.heat
        return self.comm.Iallreduce(MPI.IN_PLACE, self.energy)  # HERE

    def start_diagnostics(self):
        return [self.post_mass(), self.post_energy()]  # HERE


class WallDomain(Domain):
    def start_diagnostics(self):
        self.heat[0] = 300.0
        return [self.post_energy(), self.post_mass()]  # HERE
