# case: {"command": "diff", "runtime": "jax", "ranks": 2, "devices": 1, "needs": [], "plain": "ok", "cause": ["none"], "culprits": []}
# ruff: noqa: E501
"""Tokens are sorted by expert within each shard and unsorted afterwards. The permutations differ; the outputs agree."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

mesh = Mesh(np.array(jax.devices()), ("ep",))
EXPERTS, WIDTH = 4, 12
rng = np.random.default_rng(37)


def shard(array):
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, P("ep")), lambda i: array[i].astype("float32"))


@jax.shard_map(mesh=mesh, in_specs=(P(), P("ep"), P("ep")), out_specs=(P("ep"), P()))
def switch_layer(router, experts, x):
    probabilities = jax.nn.softmax(x @ router)
    choice = probabilities.argmax(axis=1)
    order = jnp.argsort(choice)
    dispatch = jax.nn.one_hot(choice[order], EXPERTS)
    received = jax.lax.all_to_all(jnp.einsum("te,td->etd", dispatch, x[order]), "ep", 0, 1, tiled=True)
    returned = jax.lax.all_to_all(jnp.tanh(received @ experts), "ep", 1, 0, tiled=True)
    out = jnp.einsum("te,etd->td", dispatch, returned)[jnp.argsort(order)]
    load, importance = jax.lax.pmean((dispatch.mean(axis=0), probabilities.mean(axis=0)), "ep")
    return out * probabilities.max(axis=1, keepdims=True), EXPERTS * load @ importance


def loss_fn(params, x):
    out, balance = switch_layer(*params, x)
    return jnp.mean((out - jnp.cos(x)) ** 2) + 0.01 * balance


@jax.jit
def train(params, x):
    loss, grads = jax.value_and_grad(loss_fn)(params, x)
    return jax.tree.map(lambda p, g: p - 0.5 * g, params, grads), loss


params = rng.normal(size=(WIDTH, EXPERTS)).astype(np.float32), shard(rng.normal(size=(EXPERTS, WIDTH, WIDTH)) / 4)
for _ in range(8):
    params, loss = train(params, shard(rng.normal(size=(32, WIDTH))))
print("answer", float(loss))
