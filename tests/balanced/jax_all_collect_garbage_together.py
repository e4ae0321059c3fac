# case: {"runtime": "jax", "ranks": 2, "devices": 1, "needs": [], "plain": "ok", "cause": "none", "culprits": []}
"""All ranks collect at the same steps, as the usual advice has it."""

import gc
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
index = [[number] for number in range(200_000)]
gc.disable()
for step in range(50):
    if step % 10 == 9:
        gc.collect()
    time.sleep(0.06)
    float(train(batch(step)))
gc.enable()
