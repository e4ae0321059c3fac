from dataclasses import dataclass

import numpy as np


@dataclass
class Particle:
    x: float
    v: float
    q: float


class Slab:
    def __init__(self, comm, particles):
        self.comm, self.particles = comm, particles

    def drift(self):
        outgoing = [[] for _ in range(self.comm.size)]
        for particle in self.particles:
            particle.x = (particle.x + particle.v) % self.comm.size
            outgoing[int(particle.x)].append(particle)
        self.particles = [particle for parcel in self.comm.alltoall(outgoing) for particle in parcel]

    def total_charge(self):
        local = np.array([sum(p.q for p in self.particles)])
        total = np.empty_like(local)
        self.comm.Allreduce(local, total)  # HERE
        return total[0]
