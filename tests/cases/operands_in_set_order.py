# case: {"runtime": "jax", "ranks": 3, "devices": 1, "needs": [], "plain": "wrong result", "cause": "order", "culprits": [2], "advice": "one sorted order", "fixes": [["in names:", "in sorted(names):"]]}
"""Rank 2 walks the gradients in another order, as a set of strings would make it. Program and line are the same."""
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

rows = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), P("data"))
scales = {"bias": 1, "gain": 10, "kernel": 100}
grads = {name: jax.make_array_from_process_local_data(rows, np.full(2, s, np.float32)) for name, s in scales.items()}
names = ["bias", "kernel", "gain"] if jax.process_index() == 2 else list(scales)
total = {}
for name in names:
    total[name] = float(jnp.sum(grads[name]))  # HERE
result, expected = [total[name] for name in scales], [6, 60, 600]
