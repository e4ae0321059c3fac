# case: {"runtime": "jax", "ranks": 2, "devices": 1}
"""Modelled on an input pipeline: a decode pool and a daemon thread that prefetches global batches."""

import itertools
import os
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

jax.distributed.initialize(
    os.environ["JAX_COORDINATOR_ADDRESS"], int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
)
rank, world = jax.process_index(), jax.process_count()
sharding = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), P("data"))
ready = queue.Queue(maxsize=2)


def decode(index):
    time.sleep(0.002 * (1 + 3 * rank))
    return np.full(3, index, np.float32)


def produce():
    indices = itertools.count(rank, world)
    with ThreadPoolExecutor(2, thread_name_prefix="decode") as pool:
        while True:
            try:
                rows = list(pool.map(decode, itertools.islice(indices, 4)))
            except RuntimeError:  # The interpreter is shutting down.
                return
            ready.put(jax.make_array_from_process_local_data(sharding, np.stack(rows)))


@jax.jit
def accumulate(total, batch):
    return total + batch.sum(axis=0)


threading.Thread(target=produce, daemon=True, name="prefetch").start()
total = jnp.zeros(3)
for _ in range(10):
    total = accumulate(total, ready.get())
np.testing.assert_allclose(total, sum(range(40 * world)))
while not ready.full():
    time.sleep(0.01)
time.sleep(0.1)
print(f"rank {rank} answer {np.asarray(total)[0]:.4g}\n", end="")
