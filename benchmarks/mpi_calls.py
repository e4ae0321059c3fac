"""The calls that benchmarks/mpi.py times. Two ranks run this as their script or cell."""

import math
import time

import numpy as np
from mpi4py import MPI

DEPTH = 12
comm = MPI.COMM_WORLD
other = 1 - comm.rank
mine, theirs, both = np.ones(1), np.ones(1), np.ones(2)
integers, ramp, room = np.ones(3, "i"), np.ones(500), np.ones(500)
ONES = [1, 1]


def at_depth(depth, function, *args):
    if depth > 1:
        return at_depth(depth - 1, function, *args)
    return function(*args)


def seconds_for(step, count):
    comm.Barrier()
    began = time.perf_counter()
    for number in range(count):
        step(number)
    return time.perf_counter() - began


def per_call(step, calls=1, count=1000, passes=4, depth=DEPTH - 2):
    """Time a step that makes so many calls, and gets its own number.

    The best pass counts: the first looks up names, and one wake of another process outweighs any of them.
    """
    best = math.inf
    for _ in range(passes):
        best = min(best, at_depth(depth, seconds_for, step, count))
    return best / count / calls


def reduce(_):
    comm.Allreduce(mine, theirs)


def descend_and_reduce(_):
    at_depth(DEPTH - 2, comm.Allreduce, mine, theirs)


def exchange(sent, received):
    MPI.Request.Waitall([comm.Irecv(received, other), comm.Isend(sent, other)])


def exchange_objects(number):
    MPI.Request.waitall([comm.irecv(source=other), comm.isend(number, other)])


def with_persistent_requests():
    requests = [comm.Recv_init(theirs, other), comm.Send_init(mine, other)]

    def step(_):
        MPI.Prequest.Startall(requests)
        MPI.Request.Waitall(requests)

    seconds = per_call(step, calls=2, count=500)
    for request in requests:
        request.Free()
    return seconds


def take_turns(_):
    comm.Allreduce(mine, theirs)
    comm.Allreduce(MPI.IN_PLACE, integers, MPI.MAX)
    comm.Allgather(mine, both)
    comm.Sendrecv(mine, other, recvbuf=theirs, source=other)


def copy_communicator(_):
    copy = comm.Dup()
    copy.Barrier()
    copy.Free()


def with_open_requests(count):
    """Return the time of one call, with so many receives and then as many sends."""
    rows = list(np.zeros((count, 1)))

    def step(_):
        requests = [comm.Irecv(row, other) for row in rows]
        requests += [comm.Isend(mine, other) for _ in rows]
        MPI.Request.Waitall(requests)

    return per_call(step, calls=2 * count, count=1, passes=2)


def time_large_exchanges(size):
    """Return the seconds of one exchange, over the next 256 MiB. The first so many of a job are read whole."""
    sent, received = np.ones(size // 8), np.ones(size // 8)
    count = (256 << 20) // size
    comm.Barrier()
    began = time.perf_counter()
    for _ in range(count):
        MPI.Request.Waitall([comm.Irecv(received, other), comm.Isend(sent, other)])
    return (time.perf_counter() - began) / count


def time_first_exchanges(size):
    """Return the seconds of one exchange in each stretch of a fresh job, once its agents have started."""
    time.sleep(0.3)
    return {
        "as the job's very first calls": time_large_exchanges(size),
        "in the next 256 MiB": time_large_exchanges(size),
    }


def time_polls():
    request = comm.Irecv(theirs, other, tag=1)
    requests = [request]
    times = {
        "Iprobe": per_call(lambda _: comm.Iprobe(other, 2)),
        "iprobe": per_call(lambda _: comm.iprobe(other, 2)),
        "Improbe": per_call(lambda _: comm.Improbe(other, 2)),
        "improbe": per_call(lambda _: comm.improbe(source=other, tag=2)),
        "Test": per_call(lambda _: request.Test()),
        "test": per_call(lambda _: request.test()),
        "Testall": per_call(lambda _: MPI.Request.Testall(requests)),
        "Testany": per_call(lambda _: MPI.Request.Testany(requests)),
        "Testsome": per_call(lambda _: MPI.Request.Testsome(requests)),
        "Get_status": per_call(lambda _: request.Get_status()),
    }
    comm.Barrier()
    comm.Send(mine, other, tag=1)
    request.Wait()
    return times


def time_all():
    """Return the seconds of one call of each kind.

    The first figure also holds the agents' work, and the copies of variables for which a suspended job saves up time.
    """
    return {
        "Allreduce, 100,000 in a row": at_depth(DEPTH - 2, seconds_for, reduce, 100_000) / 100_000,
        "Allreduce": per_call(reduce),
        "Allreduce with datatypes": per_call(lambda _: comm.Allreduce([mine, MPI.DOUBLE], [theirs, MPI.DOUBLE])),
        "Allreduce, through all frames each time": per_call(descend_and_reduce, depth=1),
        "Barrier": per_call(lambda _: comm.Barrier()),
        "Bcast": per_call(lambda _: comm.Bcast(mine)),
        "Allgatherv": per_call(lambda _: comm.Allgatherv(mine, [both, ONES])),
        "Iallreduce, Wait": per_call(lambda _: comm.Iallreduce(mine, theirs).Wait(), calls=2),
        "four calls in turn": per_call(take_turns, calls=4, count=250),
        "allreduce": per_call(lambda number: comm.allreduce(number), count=500),
        "bcast": per_call(lambda number: comm.bcast(number), count=500),
        "Irecv, Isend, Waitall": per_call(lambda _: exchange(mine, theirs), calls=3, count=500),
        "irecv, isend, waitall": per_call(exchange_objects, calls=3, count=500),
        "Startall, Waitall": with_persistent_requests(),
        "sendrecv with a new tag": per_call(lambda n: comm.sendrecv(n, other, n, source=other, recvtag=n)),
        "Sendrecv of 500 lengths": per_call(lambda n: comm.Sendrecv(ramp[n % 500 :], other, recvbuf=room)),
        "Dup, Barrier, Free": per_call(copy_communicator, calls=3, count=100),
        "1,000 open receives": with_open_requests(1000),
        "10,000 open receives": with_open_requests(10_000),
        **time_polls(),
    }
