# case: {"runtime": "jax", "ranks": 3, "devices": 1, "needs": [], "plain": "wrong result", "cause": "values", "culprits": [2], "says": ["\\blr\\b", "0\\.25"], "advice": "same seed and host values", "fixes": [["0.5 if rank == 2 else 0.25", "0.25"]]}
"""Rank 2 has another learning rate. The result is sharded, so no copy of anything differs afterwards."""
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

rank = jax.process_index()
mesh = Mesh(np.array(jax.devices()), ("data",))
rows, everywhere = NamedSharding(mesh, P("data")), NamedSharding(mesh, P())
w = jax.make_array_from_process_local_data(rows, np.ones(4, np.float32))
update = jax.jit(lambda w, lr: w - lr * w.mean())
w = update(w, 0.5 if rank == 2 else 0.25)  # HERE
result, expected = float(w.mean()), 0.75
