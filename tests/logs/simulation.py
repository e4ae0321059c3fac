"""The log that a job would write, under a random schedule that MPI allows."""

import random
from collections import Counter


def allreduce(items):
    return "Allreduce", f"with {items} items", None


def bcast(items, root=0):
    return "Bcast", f"({items} items, root={root})", root


def barrier():
    return "Barrier", "", None


def send(target, tag=0, items=4):
    return "Send", f"-> {target} (tag {tag}, {items} items)", target


def recv(source, tag=-1, items=4):
    return "Recv", f"<- {source} (tag {tag}, {items} items)", source


def simulate(programs, seed=0):
    """Return the log's lines. Sends and broadcasts are buffered."""
    chance = random.Random(seed)
    ranks = range(len(programs))
    completed = [0 for _ in ranks]
    collectives_entered = [[] for _ in ranks]
    inside_call = set()
    in_transit = Counter()  # messages, by source and target

    def can_finish(rank):
        call = programs[rank][completed[rank]]
        name, _, peer = call
        if name == "Recv":
            return in_transit[peer, rank] > 0
        if name == "Send":
            return True
        position = len(collectives_entered[rank]) - 1
        awaited = [peer] if name == "Bcast" else ranks
        return all(collectives_entered[other][position : position + 1] == [call] for other in awaited)

    def can_move(rank):
        if rank in inside_call:
            return can_finish(rank)
        return completed[rank] < len(programs[rank])

    lines = []
    while ready := [rank for rank in ranks if can_move(rank)]:
        rank = chance.choice(ready)
        call = programs[rank][completed[rank]]
        name, arguments, peer = call
        head = f"r{rank} | id{rank:02}{completed[rank]:04} | MPI_{name}"
        if rank in inside_call:
            inside_call.remove(rank)
            completed[rank] += 1
            if name == "Recv":
                in_transit[peer, rank] -= 1
            line = f"{head} done with code 0 (1.00e-04s)"
        else:
            inside_call.add(rank)
            if name == "Send":
                in_transit[rank, peer] += 1
            elif name != "Recv":
                collectives_entered[rank].append(call)
            line = f"{head} {arguments}".strip()
        lines.append(line)
    return lines
