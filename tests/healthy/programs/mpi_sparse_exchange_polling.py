# case: {"runtime": "mpi", "ranks": 3}
"""Modelled on a graph search, where ranks do not know who will write to them: Issend, Iprobe, Ibarrier."""

import time
from collections import defaultdict

from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size, VERTICES = comm.rank, comm.size, 24


def exchange(outbox, tag):
    sends = [comm.issend(items, dest=peer, tag=tag) for peer, items in outbox.items()]
    inbox, barrier, status = [], None, MPI.Status()
    while True:
        if comm.iprobe(source=MPI.ANY_SOURCE, tag=tag, status=status):
            inbox += comm.recv(source=status.Get_source(), tag=tag)
        elif barrier is None:
            if MPI.Request.Testall(sends):
                barrier = comm.Ibarrier()
        elif barrier.Test():
            return inbox
        else:
            time.sleep(0.001)


def neighbours(vertex):
    return [v for v in (2 * vertex + 1, 2 * vertex + 2) if v < VERTICES]


depth, level = {}, 0
frontier = [0] if rank == 0 else []
while comm.allreduce(bool(frontier), op=MPI.LOR):
    outbox = defaultdict(list)
    for vertex in frontier:
        depth[vertex] = level
        for other in neighbours(vertex):
            outbox[other * size // VERTICES].append(other)
    frontier = sorted(set(exchange(outbox, level)) - depth.keys())
    level += 1
assert len(depth) == VERTICES // size
assert all(d == (vertex + 1).bit_length() - 1 for vertex, d in depth.items())
print(f"rank {rank} answer {level} {sum(depth.values())}\n", end="")
