# case: {"runtime": "mpi", "ranks": 3}
"""Modelled on a particle code: structured records, probed message sizes and a custom reduction."""

import numpy as np
from mpi4py import MPI
from mpi4py.util import dtlib

comm = MPI.COMM_WORLD
rank, size = comm.rank, comm.size
record = np.dtype([("id", "i4"), ("x", "f8"), ("v", "f8")], align=True)
particle_type = dtlib.from_numpy_dtype(record).Commit()
rng = np.random.default_rng(rank)
particles = np.zeros(5 + 3 * rank, record)
particles["id"] = 100 * rank + np.arange(len(particles))
particles["x"] = rank + rng.random(len(particles))
particles["v"] = rng.uniform(-0.4, 0.4, len(particles))
before = sorted(comm.allreduce(particles["id"].tolist()))

for step in range(6):
    particles["x"] = (particles["x"] + particles["v"]) % size
    owner = particles["x"].astype(int)
    outgoing = {peer: particles[owner == peer] for peer in ((rank - 1) % size, (rank + 1) % size)}
    sends = [comm.Isend([chunk, particle_type], peer, tag=step) for peer, chunk in outgoing.items()]
    kept = [particles[owner == rank]]
    for _ in outgoing:
        status = MPI.Status()
        comm.Probe(MPI.ANY_SOURCE, step, status)
        kept.append(np.empty(status.Get_count(particle_type), record))
        comm.Recv([kept[-1], particle_type], status.source, step)
    MPI.Request.Waitall(sends)
    particles = np.sort(np.concatenate(kept), order="id")


def widen(incoming, result, datatype):
    a, b = np.frombuffer(incoming).reshape(-1, 2), np.frombuffer(result).reshape(-1, 2)
    b[:, 0], b[:, 1] = np.minimum(a[:, 0], b[:, 0]), np.maximum(a[:, 1], b[:, 1])


op, interval = MPI.Op.Create(widen, commute=True), MPI.DOUBLE.Create_contiguous(2).Commit()
box = np.array([particles["x"].min(initial=np.inf), particles["x"].max(initial=-np.inf)])
comm.Allreduce(MPI.IN_PLACE, [box, interval], op)
op.Free()
assert sorted(comm.allreduce(particles["id"].tolist())) == before
assert (particles["x"].astype(int) == rank).all() and 0 <= box[0] < box[1] < size
print(f"rank {rank} answer {len(particles)} {box[0]:.4g} {box[1]:.4g}\n", end="")
