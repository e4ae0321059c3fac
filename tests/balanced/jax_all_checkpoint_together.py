# case: {"runtime": "jax", "ranks": 3, "devices": 1, "needs": [], "plain": "ok", "cause": "none", "culprits": []}
"""Every tenth step all ranks write their shards, and meet at a barrier."""

import time

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

rank = jax.process_index()
mesh = Mesh(np.array(jax.devices()), ("data",))
rows = NamedSharding(mesh, P("data"))


def batch(step):
    return jax.make_array_from_process_local_data(rows, np.full(4, step + rank, np.float32))


train = jax.jit(lambda x: x.mean())
for step in range(40):
    time.sleep(0.05)
    float(train(batch(step)))
    if step % 10 == 9:
        time.sleep(0.3)
        multihost_utils.sync_global_devices(f"saved {step}")
