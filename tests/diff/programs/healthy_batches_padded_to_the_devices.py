# case: {"command": "diff", "runtime": "jax", "ranks": 1, "devices": 4, "needs": [], "plain": "ok", "cause": ["none"], "culprits": []}
# ruff: noqa: E501
"""Ragged batches are padded to a multiple of the devices. The shapes differ, but the padding is masked everywhere."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

mesh = Mesh(np.array(jax.devices()), ("data",))
rng = np.random.default_rng(34)
features = rng.normal(size=(75, 6)).astype(np.float32)
counts = rng.poisson(np.exp(0.4 * features[:, 0] - 0.3 * features[:, 3])).astype(np.float32)


def pad_and_shard(array):
    missing = -len(array) % jax.device_count()
    padded = np.pad(array, [(0, missing)] + [(0, 0)] * (array.ndim - 1))
    return jax.device_put(padded, NamedSharding(mesh, P("data")))


def negative_log_likelihood(params, x, y, real):
    log_rate = x @ params["slope"] + params["intercept"]
    return jnp.sum(real * (jnp.exp(log_rate) - y * log_rate)) / jnp.sum(real)


@jax.jit
def update(params, x, y, real):
    loss, grads = jax.value_and_grad(negative_log_likelihood)(params, x, y, real)
    return jax.tree.map(lambda p, g: p - 0.2 * g, params, grads), loss


params = {"slope": np.zeros(6, np.float32), "intercept": np.float32(0.1)}
params = jax.device_put(params, NamedSharding(mesh, P()))
for _ in range(4):
    for start in range(0, len(features), 30):
        x, y = features[start : start + 30], counts[start : start + 30]
        params, loss = update(params, *map(pad_and_shard, (x, y, np.ones_like(y))))
print("answer", float(loss))
