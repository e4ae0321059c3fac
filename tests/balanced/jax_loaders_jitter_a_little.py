# case: {"runtime": "jax", "ranks": 3, "devices": 1, "needs": [], "plain": "ok", "cause": "none", "culprits": []}
"""Each read takes 60 ms, give or take 2%."""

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
rng = np.random.default_rng(rank)
for step in range(60):
    time.sleep(0.06 * rng.uniform(0.98, 1.02))
    float(train(batch(step)))
