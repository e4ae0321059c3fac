# case: {"command": "diff", "runtime": "jax", "ranks": 2, "devices": 1, "needs": [], "plain": "differs", "cause": ["differs"], "culprits": []}
# ruff: noqa: E501
"""Gradients are summed over global microbatches, then divided by the number of examples that one host has loaded."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

mesh = Mesh(np.array(jax.devices()), ("data",))
microbatches = NamedSharding(mesh, P(None, "data"))
ACCUMULATE, GLOBAL_BATCH = 4, 16
host_batch = GLOBAL_BATCH // jax.process_count()
rng = np.random.default_rng(21)
optimizer = optax.chain(optax.add_decayed_weights(0.1), optax.adam(2e-2))


def summed_loss(params, x, y):
    logits = jax.nn.gelu(x @ params["w"]) @ params["v"]
    return optax.sigmoid_binary_cross_entropy(logits, y).sum()


def train_step(params, state, xs, ys):
    def accumulate(total, microbatch):
        return jax.tree.map(jnp.add, total, jax.grad(summed_loss)(params, *microbatch)), None

    total, _ = jax.lax.scan(accumulate, jax.tree.map(jnp.zeros_like, params), (xs, ys))
    grads = jax.tree.map(lambda g: g / (ACCUMULATE * host_batch), total)  # HERE
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def from_hosts(array):
    start = jax.process_index() * host_batch
    return jax.make_array_from_process_local_data(microbatches, array[:, start : start + host_batch])


train_step = jax.jit(train_step, donate_argnums=(0, 1))
params = {"w": rng.normal(size=(10, 24)).astype(np.float32) / 3, "v": rng.normal(size=24).astype(np.float32) / 5}
params, state = jax.jit(lambda p: (p, optimizer.init(p)), out_shardings=NamedSharding(mesh, P()))(params)
for _ in range(10):
    xs = rng.normal(size=(ACCUMULATE, GLOBAL_BATCH, 10)).astype(np.float32)
    ys = (xs[..., 0] > xs[..., 1]).astype(np.float32)
    params, state = train_step(params, state, from_hosts(xs), from_hosts(ys))
print("answer", float(jnp.linalg.norm(params["w"])))
