# case: {"runtime": "jax", "ranks": 2, "devices": 1, "needs": [], "plain": "wrong result", "cause": "values", "culprits": [], "says": ["batch"], "advice": "make it a sharded array", "fixes": [["np.full((4, 4), rank + 1, np.float32)", "batch"], ["for _ in", "batch = jax.make_array_from_process_local_data(rows, np.full((2, 4), rank + 1.0))\nfor _ in"], ["4.0 * (rank + 1)", "6.0"]]}
"""Each rank hands its own NumPy batch straight to jit, which takes it for the same array everywhere."""
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

rank = jax.process_index()
mesh = Mesh(np.array(jax.devices()), ("data",))
rows, everywhere = NamedSharding(mesh, P("data")), NamedSharding(mesh, P())
w = jax.make_array_from_process_local_data(rows, np.ones((2, 4), np.float32))
step = jax.jit(lambda w, batch: (w @ batch).mean())
for _ in range(3):
    loss = float(step(w, np.full((4, 4), rank + 1, np.float32)))  # HERE
result, expected = loss, 4.0 * (rank + 1)
