# case: {"runtime": "mpi", "ranks": 2}
"""Modelled on a hand-written data-parallel trainer: persistent gradient reductions and packed metadata."""

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
rng = np.random.default_rng(comm.rank)
packed = bytearray(MPI.INT.Pack_size(1, comm) + MPI.DOUBLE.Pack_size(1, comm))
steps, rate = np.zeros(1, "i"), np.zeros(1, "d")
if comm.rank == 0:
    position = MPI.INT.Pack(np.array([25], "i"), packed, 0, comm)
    MPI.DOUBLE.Pack(np.array([0.1]), packed, position, comm)
comm.Bcast([packed, MPI.PACKED])
MPI.DOUBLE.Unpack(packed, MPI.INT.Unpack(packed, 0, steps, comm), rate, comm)

params = [rng.normal(scale=0.5, size=shape).astype("f") for shape in [(3, 8), (8, 1)]]
MPI.Request.Waitall([comm.Ibcast(p, root=0) for p in params])
grads = [np.zeros_like(p) for p in params]
reductions = [comm.Allreduce_init(MPI.IN_PLACE, g, op=MPI.SUM) for g in grads]
x = rng.normal(size=(20 + 5 * comm.rank, 3)).astype("f")
y, total = x[:, :1] - x[:, 1:2], comm.allreduce(len(x))

losses = []
for _ in range(steps[0]):
    hidden = np.tanh(x @ params[0])
    error = hidden @ params[1] - y
    grads[1][:] = hidden.T @ error / total
    reductions[1].Start()
    grads[0][:] = x.T @ (error @ params[1].T * (1 - hidden**2)) / total
    reductions[0].Start()
    losses.append(comm.allreduce(float((error**2).sum())) / total)
    for _ in params:
        layer = MPI.Request.Waitany(reductions)
        params[layer] -= rate[0] * grads[layer]
for request in reductions:
    request.Free()
assert losses[-1] < losses[0] / 4
assert len(set(comm.allgather(params[0].tobytes()))) == 1
print(f"rank {comm.rank} answer {losses[-1]:.4g}\n", end="")
