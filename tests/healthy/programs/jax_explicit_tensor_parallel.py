# case: {"runtime": "jax", "ranks": 2, "devices": 2}
"""Modelled on a tensor-parallel MLP block written with explicit sharding on a two-axis mesh."""

import os

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

jax.distributed.initialize(
    os.environ["JAX_COORDINATOR_ADDRESS"], int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
)
mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(AxisType.Explicit,) * 2)
rng = np.random.default_rng(3)
host = [rng.normal(size=shape).astype(np.float32) / 3 for shape in [(8, 4), (4, 16), (16, 4)]]


def loss_fn(weights, x):
    hidden = jax.nn.relu(x @ weights[0])
    out = jnp.einsum("bh,hd->bd", hidden, weights[1], out_sharding=P("data", None))
    return jnp.mean((out - x) ** 2)


@jax.jit
def step(weights, x):
    loss, grads = jax.value_and_grad(loss_fn)(weights, x)
    return jax.tree.map(lambda w, g: w - 0.5 * g, weights, grads), loss


with jax.set_mesh(mesh):
    x = jax.device_put(host[0], P("data", None))
    weights = (jax.device_put(host[1], P(None, "model")), jax.device_put(host[2], P("model", None)))
    losses = []
    for _ in range(8):
        weights, loss = step(weights, x)
        losses.append(float(loss))
    if jax.process_index() == 0:
        print("layout", [jax.typeof(w) for w in weights])
    norm = float(jnp.sqrt(jnp.sum(weights[0] ** 2)))
expected = np.mean((np.maximum(host[0] @ host[1], 0) @ host[2] - host[0]) ** 2)
assert np.isclose(losses[0], expected, rtol=1e-4) and losses[-1] < losses[0]
print(f"rank {jax.process_index()} answer {losses[-1]:.4g} {norm:.4g}\n", end="")
