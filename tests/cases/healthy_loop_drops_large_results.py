# case: {"runtime": "jax", "ranks": 2, "devices": 1, "needs": [], "plain": "ok", "cause": "none", "culprits": [], "timeout": 3}
"""A timing loop waits for each result and drops it. The only result is large, and gone before the next poll."""
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

mesh = Mesh(np.array(jax.devices()), ("data",))
weights = jax.device_put(np.stack([np.eye(96, dtype=np.float32)] * 8), NamedSharding(mesh, P()))
batch = jax.make_array_from_process_local_data(NamedSharding(mesh, P("data")), np.ones((8192, 96), np.float32))


def loss(weights, x):
    for w in weights:
        x = jnp.tanh(x @ w)
    return jnp.mean(x**2)


gradient = jax.jit(jax.grad(loss))
gradient(weights, batch).block_until_ready()
longest = 0.0
for _ in range(100):
    began = time.monotonic()
    gradient(weights, batch).block_until_ready()
    longest = max(longest, time.monotonic() - began)
result, expected = longest < 3, True
