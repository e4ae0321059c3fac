# case: {"runtime": "jax", "ranks": 2, "devices": 1, "needs": [], "plain": "ok", "cause": "none", "culprits": []}
"""Rank 1's loader takes three times as long, but still keeps ahead of the steps."""

import queue
import threading
import time

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

rank = jax.process_index()
mesh = Mesh(np.array(jax.devices()), ("data",))
rows = NamedSharding(mesh, P("data"))


def batch(step):
    return jax.make_array_from_process_local_data(rows, np.full(4, step + rank, np.float32))


train = jax.jit(lambda x: x.mean())
ready = queue.Queue(4)


def load():
    for step in range(60):
        time.sleep(0.03 if rank == 1 else 0.01)
        ready.put(step)


threading.Thread(target=load).start()
for _ in range(60):
    loss = train(batch(ready.get()))
    time.sleep(0.06)
    float(loss)
