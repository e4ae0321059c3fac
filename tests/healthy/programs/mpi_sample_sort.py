# case: {"runtime": "mpi", "ranks": 3}
"""Modelled on a parallel sample sort: uneven scatter, Alltoallv, prefix offsets and Gatherv."""

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.Get_rank(), comm.Get_size()
N = 101
counts = np.array([N // size + (r < N % size) for r in range(size)])
keys = np.random.default_rng(1).integers(1000, size=N) if rank == 0 else None
mine = np.empty(counts[rank], np.int64)
comm.Scatterv([keys, counts, MPI.INT64_T] if rank == 0 else None, mine)
mine.sort()

samples = np.empty(size * size, np.int64)
comm.Allgather(mine[np.arange(size) * len(mine) // size], samples)
splitters = np.sort(samples)[size::size]
send_counts = np.bincount(np.searchsorted(splitters, mine), minlength=size)
recv_counts = np.empty_like(send_counts)
comm.Alltoall(send_counts, recv_counts)
bucket = np.empty(recv_counts.sum(), np.int64)
comm.Alltoallv([mine, send_counts], [bucket, recv_counts])
bucket.sort()

offset = comm.exscan(len(bucket)) or 0
layout = comm.gather((len(bucket), offset))
if rank == 0:
    result = np.empty(N, np.int64)
    sizes, offsets = zip(*layout)
    comm.Gatherv(bucket, [result, sizes, offsets, MPI.INT64_T])
    np.testing.assert_array_equal(result, np.sort(keys))
else:
    comm.Gatherv(bucket, None)
print(f"rank {rank} answer {offset} {len(bucket)} {bucket[-1]}\n", end="")
