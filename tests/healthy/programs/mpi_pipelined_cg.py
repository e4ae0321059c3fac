# case: {"runtime": "mpi", "ranks": 3}
"""Modelled on a sparse Krylov solver with uneven row blocks and overlapped nonblocking reductions."""

import numpy as np
import scipy.sparse as sparse
from mpi4py import MPI

comm = MPI.COMM_WORLD.Dup()
comm.Set_name("solver")
N = 20
blocks = np.array_split(np.arange(N), comm.size)
rows, counts = blocks[comm.rank], [len(block) for block in blocks]
full = sparse.diags([-1.0, 2.5, -1.0], [-1, 0, 1], shape=(N, N), format="csr")
a = full[rows]


def matvec(v):
    whole = np.empty(N)
    whole[rows] = v
    comm.Allgatherv(MPI.IN_PLACE, [whole, counts])
    return a @ whole


x, r = np.zeros(len(rows)), np.ones(len(rows))
p, rho = r.copy(), comm.allreduce(r @ r)
started = MPI.Wtime()
iteration = 0
while iteration < N:
    iteration += 1
    q = matvec(p)
    alpha = rho / comm.allreduce(p @ q)
    r -= alpha * q
    local, new_rho = np.array([r @ r]), np.empty(1)
    request = comm.Iallreduce(local, new_rho)
    x += alpha * p
    request.Wait()
    if new_rho[0] < 1e-18:
        break
    p, rho = r + new_rho[0] / rho * p, new_rho[0]
elapsed = np.array([MPI.Wtime() - started])
if comm.rank == 0:
    comm.Reduce(MPI.IN_PLACE, elapsed, op=MPI.MAX)
    np.savetxt("timing.txt", elapsed)
else:
    comm.Reduce(elapsed, None, op=MPI.MAX)
np.testing.assert_allclose(matvec(x), 1)
print(f"rank {comm.rank} answer {iteration} {x.sum():.4g}\n", end="")
