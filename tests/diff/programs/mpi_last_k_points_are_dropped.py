# case: {"command": "diff", "runtime": "mpi", "ranks": 3, "devices": 1, "needs": [], "plain": "differs", "cause": ["differs"], "culprits": []}
# ruff: noqa: E501
"""A self-consistent gap equation. The k-points do not divide among the ranks, and the last two belong to nobody."""

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
settings = {"points": 2000, "coupling": 2.5, "temperature": 0.05, "mu": -0.4} if comm.rank == 0 else None
settings = comm.bcast(settings)
k = np.linspace(-np.pi, np.pi, settings["points"], endpoint=False)
band = -2 * np.cos(k) - settings["mu"]
bandwidth = comm.allreduce(np.ptp(band), op=MPI.MAX)

share = settings["points"] // comm.size  # HERE
band = band[comm.rank * share : (comm.rank + 1) * share]  # HERE


def pair_susceptibility(gap):
    energy = np.hypot(band, gap)
    total = np.array([np.sum(np.tanh(energy / (2 * settings["temperature"])) / (2 * energy))])
    comm.Allreduce(MPI.IN_PLACE, total)  # HERE
    return total[0] / settings["points"]


gap = 0.1 * bandwidth
for _ in range(200):
    new = settings["coupling"] * gap * pair_susceptibility(gap)
    converged = abs(new - gap) < 1e-10
    gap = 0.3 * gap + 0.7 * new
    if converged:
        break
print("answer", gap)
