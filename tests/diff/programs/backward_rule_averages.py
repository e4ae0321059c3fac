# case: {"command": "diff", "runtime": "jax", "ranks": 2, "devices": 1, "needs": [], "plain": "differs", "cause": ["differs"], "culprits": []}
# ruff: noqa: E501
"""Megatron's pair of operators by custom_vjp. The one at the entry must sum cotangents over shards, and averages."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

mesh = Mesh(np.array(jax.devices()), ("tp",))
rng = np.random.default_rng(16)
SPECS = {"embed": P(), "up": P(None, "tp"), "down": P("tp")}


@jax.custom_vjp
def enter_parallel(x):
    return x


def enter_backward(_, cotangent):
    return (jax.lax.pmean(cotangent, "tp"),)  # HERE


@jax.custom_vjp
def leave_parallel(x):
    return jax.lax.psum(x, "tp")


enter_parallel.defvjp(lambda x: (x, None), enter_backward)
leave_parallel.defvjp(lambda x: (jax.lax.psum(x, "tp"), None), lambda _, cotangent: (cotangent,))


def loss_fn(params, x, y):
    stream = x @ params["embed"]
    hidden = enter_parallel(stream)  # HERE
    stream = stream + leave_parallel(jnp.tanh(hidden @ params["up"]) @ params["down"])
    return jnp.mean((stream - y) ** 2)


@jax.jit
@jax.shard_map(mesh=mesh, in_specs=(SPECS, P(), P()), out_specs=(SPECS, P()), check_vma=False)
def train(params, x, y):
    loss, grads = jax.value_and_grad(loss_fn)(params, x, y)
    return jax.tree.map(lambda p, g: p - 0.2 * g, params, grads), loss


def initial(name, *shape):
    values = (rng.normal(size=shape) / shape[0] ** 0.5).astype(np.float32)
    return jax.make_array_from_callback(shape, NamedSharding(mesh, SPECS[name]), lambda index: values[index])


params = {"embed": initial("embed", 8, 8), "up": initial("up", 8, 32), "down": initial("down", 32, 8)}
for _ in range(8):
    x = rng.normal(size=(16, 8)).astype(np.float32)
    params, loss = train(params, x, np.sin(x))
print("answer", float(loss))
