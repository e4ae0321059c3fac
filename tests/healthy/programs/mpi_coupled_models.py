# case: {"runtime": "mpi", "ranks": 3}
"""Modelled on a climate coupler: two components on split communicators, joined by an intercommunicator."""

import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
is_ocean = world.rank == world.size - 1
local = world.Split(color=int(is_ocean), key=world.rank)
coupler = local.Create_intercomm(0, world, 0 if is_ocean else world.size - 1, tag=7)


def atmosphere():
    air = np.full(4, 10.0 + 10 * local.rank)
    surface = np.empty(4)
    for _ in range(5):
        coupler.Bcast(surface, root=0)
        flux = 0.2 * (air - surface)
        air -= flux
        coupler.Reduce(flux, None, op=MPI.SUM, root=0)
        for _ in range(2):
            air += 0.1 * (local.allreduce(air) / local.size - air)
    coupler.bcast(
        {"calendar": "noleap"} if local.rank == 0 else None, root=MPI.ROOT if local.rank == 0 else MPI.PROC_NULL
    )
    return air


def ocean():
    water, flux = np.arange(4.0), np.empty(4)
    for _ in range(5):
        coupler.Bcast(water, root=MPI.ROOT)
        coupler.Reduce(None, flux, op=MPI.SUM, root=MPI.ROOT)
        water += flux
    assert coupler.bcast(None, root=0) == {"calendar": "noleap"}
    return water


field = ocean() if is_ocean else atmosphere()
merged = coupler.Merge(high=is_ocean)
assert np.isclose(merged.allreduce(field.sum()), 126)
for comm in (merged, coupler, local):
    comm.Free()
print(f"rank {world.rank} answer {field.mean():.4g}\n", end="")
