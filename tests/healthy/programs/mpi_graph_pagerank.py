# case: {"runtime": "mpi", "ranks": 3}
"""Modelled on a partitioned graph code that swaps ghost values with neighbourhood collectives."""

import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
rank, PER = world.rank, 4
N = PER * world.size
links = np.zeros((N, N))
for page in range(N):
    targets = {max(page - 1, 0), min(page + 2, N - 1), page // PER * PER}
    links[list(targets), page] = 1 / len(targets)


def block(r):
    return slice(r * PER, (r + 1) * PER)


others = [r for r in range(world.size) if r != rank]
sources = [r for r in others if links[block(rank), block(r)].any()]
destinations = [r for r in others if links[block(r), block(rank)].any()]
graph = world.Create_dist_graph_adjacent(sources, destinations, reorder=False)
assert graph.neighbor_alltoall([(rank, d) for d in destinations]) == [(s, rank) for s in sources]

score, reference = np.full(PER, 1 / N), np.full(N, 1 / N)
ghosts = np.empty((len(sources), PER))
for _ in range(15):
    request = graph.Ineighbor_allgather([score, MPI.DOUBLE], [ghosts, MPI.DOUBLE])
    incoming = links[block(rank), block(rank)] @ score
    request.Wait()
    for source, values in zip(sources, ghosts):
        incoming += links[block(rank), block(source)] @ values
    score = 0.15 / N + 0.85 * incoming
    reference = 0.15 / N + 0.85 * links @ reference
best, page = graph.allreduce((score.max(), rank * PER + int(score.argmax())), op=MPI.MAXLOC)
np.testing.assert_allclose(score, reference[block(rank)])
assert page == reference.argmax()
graph.Free()
print(f"rank {rank} answer {page} {best:.4g}\n", end="")
