# case: {"command": "diff", "runtime": "jax", "ranks": 2, "devices": 1, "needs": [], "plain": "ok", "cause": ["none"], "culprits": []}
# ruff: noqa: E501
"""A bias before batch norm has a gradient of pure rounding, which Adam scales up. It has no effect on the loss."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

mesh = Mesh(np.array(jax.devices()), ("data",))
rng = np.random.default_rng(40)
optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, 20))


def loss_fn(params, key, x, y):
    hidden = x @ params["kernel"] + params["bias"]
    hidden = (hidden - hidden.mean(axis=0)) * jax.lax.rsqrt(hidden.var(axis=0) + 1e-5)
    hidden = jax.nn.gelu(hidden * params["scale"])
    hidden = hidden * jax.random.bernoulli(key, 0.9, hidden.shape) / 0.9
    return optax.l2_loss(hidden @ params["readout"], y).mean()


@jax.jit
def train_step(params, state, key, x):
    key, dropout_key = jax.random.split(key)
    loss, grads = jax.value_and_grad(loss_fn)(params, dropout_key, x, x[:, 0] * x[:, 1])
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(params, updates), state, key, loss


def initialise():
    kernel_key, readout_key, key = jax.random.split(jax.random.key(1), 3)
    params = {
        "kernel": jax.random.normal(kernel_key, (8, 32)) / 3,
        "bias": jnp.zeros(32),
        "scale": jnp.ones(32),
        "readout": jax.random.normal(readout_key, (32,)) / 6,
    }
    return params, optimizer.init(params), key


params, state, key = jax.jit(initialise, out_shardings=NamedSharding(mesh, P()))()
for _ in range(20):
    mine = np.split(rng.normal(size=(48, 8)).astype(np.float32), jax.process_count())[jax.process_index()]
    x = jax.make_array_from_process_local_data(NamedSharding(mesh, P("data")), mine)
    params, state, key, loss = train_step(params, state, key, x)
print("answer", float(loss))
