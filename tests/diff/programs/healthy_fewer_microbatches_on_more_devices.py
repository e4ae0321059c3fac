# case: {"command": "diff", "runtime": "jax", "ranks": 2, "devices": 1, "needs": [], "plain": "ok", "cause": ["none"], "culprits": []}
# ruff: noqa: E501
"""The batch of a step is fixed and so is a device's microbatch, so more devices accumulate fewer times to one sum."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

mesh = Mesh(np.array(jax.devices()), ("data",))
BATCH, PER_DEVICE = 64, 8
ROUNDS = BATCH // (PER_DEVICE * jax.device_count())
rng = np.random.default_rng(41)
optimizer = optax.chain(optax.clip_by_global_norm(0.3), optax.adamw(5e-3, weight_decay=0.1))


def loss_fn(params, x):
    code = jnp.tanh(x @ params["encoder"])
    return jnp.mean((code @ params["decoder"] - x) ** 2)


@partial(jax.jit, donate_argnames=("params", "state"))
def train_step(params, state, batch):
    microbatches = batch.reshape(ROUNDS, -1, batch.shape[-1])
    microbatches = jax.lax.with_sharding_constraint(microbatches, NamedSharding(mesh, P(None, "data")))

    def accumulate(total, x):
        return jax.tree.map(lambda t, new: t + new / ROUNDS, total, jax.value_and_grad(loss_fn)(params, x)), None

    (loss, grads), _ = jax.lax.scan(accumulate, (0.0, jax.tree.map(jnp.zeros_like, params)), microbatches)
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss


def next_batch():
    batch = rng.normal(size=(BATCH, 12)).cumsum(axis=1).astype(np.float32)
    return jax.make_array_from_callback(batch.shape, NamedSharding(mesh, P("data")), lambda index: batch[index])


params = {"encoder": rng.normal(size=(12, 6)) / 4, "decoder": rng.normal(size=(6, 12)) / 3}
params, state = jax.jit(lambda p: (p, optimizer.init(p)), out_shardings=NamedSharding(mesh, P()))(params)
for _ in range(15):
    params, state, loss = train_step(params, state, next_batch())
print("answer", float(loss))
