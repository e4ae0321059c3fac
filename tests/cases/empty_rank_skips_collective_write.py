# case: {"runtime": "mpi", "ranks": 3, "devices": 1, "needs": [], "plain": "hang", "cause": "absent", "culprits": [2], "advice": "Every rank must make the same calls", "fixes": [["if particles.size:", "if True:"]], "result": ["total", 200]}
"""A snapshot is written with collective MPI-IO. Rank 2 has no particles left and skips the write,
which the others then never finish."""
import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
rank = comm.Get_rank()
particles = np.full(0 if rank == 2 else 100, float(rank))
offset = comm.exscan(particles.nbytes) or 0
snapshot = MPI.File.Open(comm, "snapshot.bin", MPI.MODE_CREATE | MPI.MODE_WRONLY | MPI.MODE_DELETE_ON_CLOSE)
if particles.size:  # HERE
    snapshot.Write_at_all(offset, particles)  # HERE
total = comm.allreduce(particles.size)
snapshot.Close()
