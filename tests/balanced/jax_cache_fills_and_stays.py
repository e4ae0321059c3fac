# case: {"runtime": "jax", "ranks": 2, "devices": 1, "needs": [], "plain": "ok", "cause": "none", "culprits": []}
"""Each rank caches its 30 samples of 8 MB in the first epoch, and reuses them in three more."""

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
cache = {}
for step in range(120):
    if step % 30 not in cache:
        cache[step % 30] = np.full(2_000_000, step, np.float32)
    time.sleep(0.04)
    float(train(batch(step)))
