# case: {"runtime": "jax", "ranks": 3, "devices": 1, "needs": [], "plain": "ok", "cause": "none", "culprits": [], "nans": true}
"""A NaN and a -inf arise inside the step and are dropped there, so --nans has nothing to report."""
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

rank = jax.process_index()
mesh = Mesh(np.array(jax.devices()), ("data",))
rows, everywhere = NamedSharding(mesh, P("data")), NamedSharding(mesh, P())
x = jax.make_array_from_process_local_data(rows, np.array([-1.0, np.e], np.float32))
score = jax.jit(lambda x: jnp.where(x > 0, jnp.log(x), 0.0).sum() + jax.nn.softmax(jnp.where(x > 0, x, -jnp.inf)).sum())
result, expected = float(score(x)), 4.0
