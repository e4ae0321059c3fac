# case: {"runtime": "mpi", "ranks": 3}
"""Modelled on a data preparation job: large pickled columns, a ring pass and a sequential manifest."""

from collections import Counter
from pathlib import Path

import numpy as np
from mpi4py import MPI
from mpi4py.util import pkl5, sync

comm = pkl5.Intracomm(MPI.COMM_WORLD)
rank, size = comm.rank, comm.size
schema = comm.bcast({"classes": 4, "scale": np.linspace(1, 2, 8)} if rank == 0 else None)
parts = None
if rank == 0:
    parts = [{"id": ids, "features": np.outer(ids, schema["scale"])} for ids in np.array_split(np.arange(10_000), size)]
part = comm.scatter(parts)

outgoing = [{name: column[part["id"] % size == peer] for name, column in part.items()} for peer in range(size)]
requests = [comm.isend(outgoing[peer], dest=peer, tag=3) for peer in range(size)]
pieces = [comm.recv(source=peer, tag=3) for peer in range(size)]
pkl5.Request.waitall(requests)
part = {name: np.concatenate([piece[name] for piece in pieces]) for name in part}
assert (part["id"] % size == rank).all()
np.testing.assert_array_equal(part["features"][:, 0], part["id"])

travelling = Counter((part["id"] % schema["classes"]).tolist())
totals = travelling.copy()
for _ in range(size - 1):
    travelling = comm.sendrecv(travelling, dest=(rank + 1) % size, source=(rank - 1) % size)
    totals += travelling
assert set(totals.values()) == {2500}

with sync.Sequential(comm), open("manifest.txt", "a") as manifest:
    manifest.write(f"part{rank}\n")
comm.barrier()
assert Path("manifest.txt").read_text().split() == [f"part{r}" for r in range(size)]
print(f"rank {rank} answer {len(part['id'])} {part['features'].mean():.4g}\n", end="")
