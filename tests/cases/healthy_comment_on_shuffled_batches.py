# case: {"runtime": "jax", "ranks": 3, "devices": 1, "needs": [], "plain": "ok", "cause": "none", "culprits": []}
"""Each rank takes the batches in an order of its own. The comment must not make that a finding."""
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

rank = jax.process_index()
mesh = Mesh(np.array(jax.devices()), ("data",))
rows, everywhere = NamedSharding(mesh, P("data")), NamedSharding(mesh, P())
batches = [jax.make_array_from_process_local_data(rows, np.full(2, i, np.float32)) for i in range(3)]
step = jax.jit(jnp.sum)
total = 0.0
for i in [2, 0, 1] if rank == 2 else [0, 1, 2]:
    total += float(step(batches[i]))  # was history[i] = loss
result, expected = total, 18.0
