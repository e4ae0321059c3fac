# case: {"runtime": "mpi", "ranks": 3}
"""Modelled on a quantum chemistry integral loop: an atomic task counter and one-sided accumulation."""

import time

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
TASKS, WIDTH = 18, 4
counter = MPI.Win.Allocate(8 if comm.rank == 0 else 0, disp_unit=8, comm=comm)
if comm.rank == 0:
    counter.Lock(0)
    counter.Put(np.zeros(1, np.int64), 0)
    counter.Unlock(0)
fock = np.zeros(WIDTH)
window = MPI.Win.Create(fock, fock.itemsize, comm=comm)
comm.Barrier()


def next_task():
    one, ticket = np.ones(1, np.int64), np.empty(1, np.int64)
    counter.Lock(0, MPI.LOCK_SHARED)
    counter.Fetch_and_op(one, ticket, 0, op=MPI.SUM)
    counter.Unlock(0)
    return int(ticket[0])


done = 0
window.Lock_all()
while (task := next_task()) < TASKS:
    time.sleep(0.003 * (task % 3))
    contribution = np.arange(WIDTH) * float(task)
    window.Accumulate(contribution, task % comm.size, op=MPI.SUM)
    window.Flush(task % comm.size)
    done += 1
window.Unlock_all()
assert comm.allreduce(done) == TASKS

neighbour, theirs = (comm.rank + 1) % comm.size, np.empty(WIDTH)
window.Fence(MPI.MODE_NOPRECEDE)
window.Get(theirs, neighbour)
window.Fence(MPI.MODE_NOSUCCEED)
np.testing.assert_array_equal(theirs, np.arange(WIDTH) * sum(range(neighbour, TASKS, comm.size)))
window.Free()
counter.Free()
print(f"rank {comm.rank} answer {fock.sum():.4g}\n", end="")
