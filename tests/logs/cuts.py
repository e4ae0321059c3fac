"""Seeded logs of healthy jobs, and the ways in which people cut them. Each cut returns the contents of its files."""

import random

from tests.logs.simulation import allreduce, barrier, bcast, recv, send, simulate

REAL_HEALTHY = ("healthy_training.log", "healthy_ring.log", "rooted.log", "pipeline.log", "every_call.log")


def ring(rank, size):
    return [send((rank + 1) % size), recv((rank - 1) % size)]


def halo(rank, size):
    left, right = (rank - 1) % size, (rank + 1) % size
    return [send(right, tag=1), send(left, tag=2), recv(left, tag=1), recv(right, tag=2)]


def pipeline(rank, size):
    return [recv(rank - 1, items=10**6)] * (rank > 0) + [send(rank + 1, items=10**6)] * (rank < size - 1)


# One step of each program, by rank and number of ranks.
STEPS = {
    "one sum": lambda rank, size: [allreduce(1)],
    "training": lambda rank, size: [allreduce(1), allreduce(1), bcast(2), allreduce(144), allreduce(12)],
    "broadcasts": lambda rank, size: [bcast(2), bcast(5, root=1), bcast(7)],
    "a ring": ring,
    "a ring and a sum": lambda rank, size: [*ring(rank, size), allreduce(1)],
    "a halo": halo,
    "a pipeline": lambda rank, size: [*pipeline(rank, size), allreduce(3), barrier()],
}


def healthy_log(step, chance):
    size, steps = chance.randint(2, 5), chance.randint(6, 12)
    programs = [[bcast(9), *step(rank, size) * steps, allreduce(77)] for rank in range(size)]
    return simulate(programs, chance.random())


def by_rank(lines):
    ranks = {}
    for line in lines:
        ranks.setdefault(line.split()[0], []).append(line)
    return list(ranks.values())


def head(lines, chance):
    return lines[: chance.randint(1, len(lines))]


def tail(lines, chance):
    return lines[-chance.randint(10, 60) :]


def head_in_bytes(lines, chance):
    text = "\n".join(lines)
    return text[: chance.randint(60, len(text))]


def buffered(lines, chance):
    """Each rank's lines come out in blocks, and the last block of each is missing."""
    blocks, written = {}, []
    length = chance.randint(2, 9)
    for line in lines:
        block = blocks.setdefault(line.split()[0], [])
        block.append(line)
        if len(block) == length:
            written += block
            block.clear()
    return written or lines


CUTS = {
    "end cut at a line": lambda lines, chance: [head(lines, chance)],
    "end cut at a byte": lambda lines, chance: [head_in_bytes(lines, chance)],
    "end still in buffers": lambda lines, chance: [buffered(head(lines, chance), chance)],
    "each rank's end cut": lambda lines, chance: [head(own, chance) for own in by_rank(lines)],
    "tail": lambda lines, chance: [tail(lines, chance)],
    "tail in bytes": lambda lines, chance: ["\n".join(lines)[-chance.randint(200, 3000) :]],
    "tail while it runs": lambda lines, chance: [tail(head(lines, chance), chance)],
    "each rank's tail": lambda lines, chance: [tail(own, chance) for own in by_rank(lines)],
    "each rank's tail while it runs": lambda lines, chance: [tail(own, chance) for own in by_rank(head(lines, chance))],
    "each rank's tail at another time": lambda lines, chance: [
        tail(head(own, chance), chance) for own in by_rank(lines)
    ],
}


def cut_logs(cut, seeds):
    """Yield the program's name, the seed and the files, for each program and seed."""
    for name, step in STEPS.items():
        for seed in range(seeds):
            chance = random.Random(f"{name} {seed}")
            yield name, seed, cut(healthy_log(step, chance), chance)
