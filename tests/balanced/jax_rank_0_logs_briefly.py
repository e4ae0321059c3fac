# case: {"runtime": "jax", "ranks": 2, "devices": 1, "needs": [], "plain": "ok", "cause": "none", "culprits": []}
"""Rank 0 logs for 2 ms in a step of 80."""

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
for step in range(45):
    time.sleep(0.08)
    loss = float(train(batch(step)))
    if rank == 0:
        time.sleep(0.002)
