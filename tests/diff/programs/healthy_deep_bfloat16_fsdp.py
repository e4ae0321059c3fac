# case: {"command": "diff", "runtime": "jax", "ranks": 2, "devices": 1, "needs": [], "plain": "ok", "cause": ["none"], "culprits": []}
# ruff: noqa: E501
"""24 rematerialised layers in bfloat16 under FSDP, with clipping and AdamW. Only the order of the sums changes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

mesh = Mesh(np.array(jax.devices()), ("fsdp",))
weights, rows = NamedSharding(mesh, P(None, "fsdp")), NamedSharding(mesh, P("fsdp"))
DEPTH, WIDTH = 24, 32
rng = np.random.default_rng(30)
optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(2e-3))


def distribute(array, sharding):
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index].astype(np.float32))


@jax.checkpoint
def block(x, layer):
    up, down = (w.astype(jnp.bfloat16) for w in layer)
    normed = jax.nn.standardize(x.astype(jnp.float32)).astype(jnp.bfloat16)
    return jax.lax.with_sharding_constraint(x + jax.nn.gelu(normed @ up) @ down, rows), None


def loss_fn(params, x):
    out, _ = jax.lax.scan(block, x.astype(jnp.bfloat16), params)
    return jnp.mean((out.astype(jnp.float32) - jnp.sin(2 * x)) ** 2)


@partial(jax.jit, donate_argnums=(0, 1))
def train_step(params, state, x):
    loss, grads = jax.value_and_grad(loss_fn)(params, x)
    updates, state = optimizer.update(grads, state, params)
    return jax.lax.with_sharding_constraint(optax.apply_updates(params, updates), weights), state, loss


params = tuple(distribute(scale * rng.normal(size=(DEPTH, WIDTH, WIDTH)), weights) for scale in (0.18, 0.05))
state = optimizer.init(params)
for _ in range(10):
    params, state, loss = train_step(params, state, distribute(rng.normal(size=(16, WIDTH)), rows))
print("answer", float(loss))
