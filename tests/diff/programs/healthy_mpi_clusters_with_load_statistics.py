# case: {"command": "diff", "runtime": "mpi", "ranks": 2, "devices": 1, "needs": [], "plain": "ok", "cause": ["none"], "culprits": []}
# ruff: noqa: E501
"""k-means on scattered points. The log of each rank's load depends on the number of ranks; the centres do not."""

import time

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
CLUSTERS = 4
pieces = centres = None
if comm.rank == 0:
    rng = np.random.default_rng(48)
    galaxies = 3 * rng.normal(size=(CLUSTERS, 3))[rng.integers(CLUSTERS, size=1001)] + rng.normal(size=(1001, 3))
    pieces, centres = np.array_split(galaxies.astype(np.float32), comm.size), galaxies[:CLUSTERS].astype(np.float32)
points = comm.scatter(pieces)
heaviest = comm.reduce(len(points), op=MPI.MAX)

labels = np.full(len(points), -1)
began = time.perf_counter()
for _ in range(50):
    centres = comm.bcast(centres)
    distances = np.sum((points[:, None] - centres) ** 2, axis=2)
    labels, previous = distances.argmin(axis=1), labels
    if comm.allreduce(int(np.sum(labels != previous))) == 0:
        break
    members = np.eye(CLUSTERS, dtype=np.float32)[labels]
    sums, counts = comm.reduce(members.T @ points), comm.reduce(members.sum(axis=0))
    if comm.rank == 0:
        centres = sums / np.maximum(counts, 1)[:, None]
slowest = comm.reduce(time.perf_counter() - began, op=MPI.MAX)
if comm.rank == 0:
    print(f"at most {heaviest} points and {slowest:.3f} s on a rank")
print("answer", comm.allreduce(float(distances.min(axis=1).sum())))
