# case: {"command": "diff", "runtime": "jax", "ranks": 2, "devices": 1, "needs": [], "plain": "differs", "cause": ["differs"], "culprits": []}
# ruff: noqa: E501
"""FSDP by hand, with Adam. The gradient is clipped by the norm of each device's slice, not by that of the whole."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

mesh = Mesh(np.array(jax.devices()), ("fsdp",))
sliced = NamedSharding(mesh, P("fsdp"))
rng = np.random.default_rng(10)
teacher = rng.normal(size=(16, 4))
adam = optax.adam(1e-2)
MAX_NORM = 1.0


def shard(array):
    return jax.make_array_from_callback(array.shape, sliced, lambda index: array[index].astype(np.float32))


def loss_fn(params, x, y):
    return jnp.mean((jnp.tanh(x @ params["hidden"]) @ params["out"] - y) ** 2)


@jax.shard_map(mesh=mesh, in_specs=P("fsdp"), out_specs=(P(), P("fsdp")), check_vma=False)
def clipped_gradients(slices, x, y):
    params = jax.tree.map(lambda p: jax.lax.all_gather(p, "fsdp", tiled=True), slices)
    loss, grads = jax.value_and_grad(loss_fn)(params, x, y)
    grads = jax.tree.map(lambda g: jax.lax.psum_scatter(g, "fsdp", tiled=True) / mesh.size, grads)
    norm = jnp.sqrt(sum(jnp.sum(g**2) for g in jax.tree.leaves(grads)))  # HERE
    grads = jax.tree.map(lambda g: g * jnp.minimum(1.0, MAX_NORM / norm), grads)  # HERE
    return jax.lax.pmean(loss, "fsdp"), grads


def train_step(params, state, x, y):
    loss, grads = clipped_gradients(params, x, y)
    updates, state = adam.update(grads, state)
    return optax.apply_updates(params, updates), state, loss


train_step = jax.jit(train_step, donate_argnums=(0, 1))
params = {"hidden": shard(rng.normal(size=(16, 32)) / 4), "out": shard(rng.normal(size=(32, 4)) / 6)}
state = jax.jit(adam.init)(params)
for _ in range(15):
    x = rng.normal(size=(16, 16))
    params, state, loss = train_step(params, state, shard(x), shard(x @ teacher))
print("answer", float(loss))
