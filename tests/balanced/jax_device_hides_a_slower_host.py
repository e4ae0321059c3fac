# case: {"runtime": "jax", "ranks": 2, "devices": 1, "needs": [], "plain": "ok", "cause": "none", "culprits": []}
"""The host runs ahead. Rank 1's logging ends before the step that it overlaps."""

import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

rank = jax.process_index()
mesh = Mesh(np.array(jax.devices()), ("data",))
rows = NamedSharding(mesh, P("data"))


def device_work(x):
    time.sleep(0.08)
    return x


@jax.jit
@jax.shard_map(mesh=mesh, in_specs=P("data"), out_specs=P(), check_vma=False)
def step(x):
    x = jax.lax.psum(x, "data")
    return jax.lax.psum(jax.pure_callback(device_work, jax.ShapeDtypeStruct(x.shape, x.dtype), x), "data")


x = jax.make_array_from_process_local_data(rows, np.full(4, rank, np.float32))
launcher = ThreadPoolExecutor(1)
step(x).block_until_ready()
for _ in range(40):
    running = launcher.submit(lambda: step(x).block_until_ready())
    time.sleep(0.04 if rank == 1 else 0.005)
    running.result()
launcher.shutdown()
