# case: {"runtime": "jax", "ranks": 3, "devices": 1, "needs": [], "plain": "wrong result", "cause": "nan", "culprits": [1], "nans": true, "advice": "add a small constant", "fixes": [["axis=1))", "axis=1) + 1e-12)"]]}
"""At step 3 rank 1 gets an all-padding row. Its norm is fine, the norm's gradient is not, and the sum
spreads that to all ranks. The -inf of the mask is innocent, and the weights are donated."""
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

rank = jax.process_index()
mesh = Mesh(np.array(jax.devices()), ("data",))
rows, everywhere = NamedSharding(mesh, P("data")), NamedSharding(mesh, P())
w = jax.device_put(np.eye(8, dtype=np.float32), everywhere)


def loss(w, x):
    attention = jax.nn.softmax(jnp.where(jnp.arange(8) < 6, x @ w, -jnp.inf))
    length = jnp.sqrt(jnp.sum((x @ w) ** 2, axis=1))  # HERE
    return length.mean() + attention.mean()


train = jax.jit(lambda w, x: w - 0.01 * jax.grad(loss)(w, x), donate_argnums=0)
for step in range(6):
    local = np.ones((4, 8), np.float32)
    if rank == 1 and step == 3:
        local[2] = 0
    w = train(w, jax.make_array_from_process_local_data(rows, local))
result, expected = bool(np.isfinite(w).all()), True
