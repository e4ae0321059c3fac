# case: {"runtime": "mpi", "ranks": 3}
"""Modelled on a parameter server whose rank 0 serves from a thread while it also trains."""

import threading
import time

import numpy as np
from mpi4py import MPI

assert MPI.Query_thread() == MPI.THREAD_MULTIPLE
world = MPI.COMM_WORLD
service = world.Dup()
REQUEST, REPLY = 1, 2


def serve(stop):
    weights, status = np.zeros(4), MPI.Status()
    while not stop.is_set():
        message = service.improbe(tag=REQUEST, status=status)
        if message is None:
            time.sleep(0.001)
            continue
        verb, payload = message.recv()
        if verb == "push":
            weights += payload
        service.send(weights, dest=status.source, tag=REPLY)


def call(verb, payload=None):
    reply = service.irecv(source=0, tag=REPLY)
    service.send((verb, payload), dest=0, tag=REQUEST)
    return reply.wait()


stop = threading.Event()
server = threading.Thread(target=serve, args=(stop,), name="server")
if world.rank == 0:
    server.start()
for _epoch in range(3):
    for _ in range(2 + world.rank):
        call("push", np.arange(4.0) * (world.rank + 1))
    world.Barrier()
weights = call("pull")
world.Barrier()
if world.rank == 0:
    stop.set()
    server.join()
np.testing.assert_array_equal(weights, 60 * np.arange(4))
service.Free()
print(f"rank {world.rank} answer {weights.sum():.4g}\n", end="")
