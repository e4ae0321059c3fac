# case: {"command": "diff", "runtime": "jax", "ranks": 2, "devices": 1, "needs": [], "plain": "differs", "cause": ["differs"], "culprits": []}
# ruff: noqa: E501
"""Sequence-parallel attention. The causal mask uses global positions, but the rotary embedding counts from zero."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

mesh = Mesh(np.array(jax.devices()), ("seq",))
LENGTH, WIDTH, LAYERS = 32, 16, 3
rng = np.random.default_rng(14)
projections = (rng.normal(size=(LAYERS, 3, WIDTH, WIDTH)) / 4).astype(np.float32)
embedded = rng.normal(size=(LENGTH, WIDTH)).astype(np.float32)


def rotate(x):
    frequencies = 100.0 ** (-jnp.arange(WIDTH // 2) / (WIDTH // 2))
    angles = jnp.arange(x.shape[0])[:, None] * frequencies  # HERE
    even, odd, cos, sin = x[:, ::2], x[:, 1::2], jnp.cos(angles), jnp.sin(angles)  # HERE
    return jnp.concatenate([even * cos - odd * sin, even * sin + odd * cos], axis=1)  # HERE


@jax.shard_map(mesh=mesh, in_specs=(P(), P("seq")), out_specs=P("seq"))
def attention(w, x):
    q, k, v = rotate(x @ w[0]), rotate(x @ w[1]), x @ w[2]
    k, v = jax.lax.all_gather((k, v), "seq", tiled=True)
    position = jax.lax.axis_index("seq") * len(x) + jnp.arange(len(x))
    scores = jnp.where(position[:, None] >= jnp.arange(LENGTH), q @ k.T / WIDTH**0.5, -1e30)
    return jax.nn.softmax(scores) @ v


@jax.jit
def encode(projections, x):
    x = jax.lax.fori_loop(0, LAYERS, lambda layer, x: x + attention(projections[layer], x), x)
    return jnp.mean(x**2)


x = jax.make_array_from_callback(embedded.shape, NamedSharding(mesh, P("seq")), lambda index: embedded[index])
print("answer", float(encode(projections, x)))
