# case: {"runtime": "mpi", "ranks": 3}
"""Modelled on a Monte Carlo transport code that keeps one cross-section table per node."""

import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
node = world.Split_type(MPI.COMM_TYPE_SHARED, key=world.rank)
leaders = world.Split(0 if node.rank == 0 else MPI.UNDEFINED, world.rank)
POINTS, SAMPLES = 256, 2000
itemsize = MPI.DOUBLE.Get_size()
window = MPI.Win.Allocate_shared(POINTS * itemsize if node.rank == 0 else 0, itemsize, comm=node)
memory, _ = window.Shared_query(0)
table = np.ndarray(POINTS, dtype="d", buffer=memory)
energies = np.linspace(0, 1, POINTS)

window.Lock_all(MPI.MODE_NOCHECK)
if leaders != MPI.COMM_NULL:
    if leaders.rank == 0:
        table[:] = np.exp(-energies)
    leaders.Bcast(table, root=0)
window.Sync()
node.Barrier()
window.Sync()

seed = world.scatter(np.random.SeedSequence(9).spawn(world.size) if world.rank == 0 else None)
tally = np.interp(np.random.default_rng(seed).random(SAMPLES), energies, table).mean()
window.Unlock_all()
node_tally = node.reduce(tally)
estimate = None
if leaders:
    estimate = leaders.allreduce(node_tally) / world.size
    leaders.Free()
estimate = node.bcast(estimate)
assert abs(estimate - (1 - np.exp(-1))) < 0.01
window.Free()
print(f"rank {world.rank} answer {estimate:.4g}\n", end="")
