# case: {"command": "diff", "runtime": "jax", "ranks": 2, "devices": 2, "needs": [], "plain": "differs", "cause": ["differs"], "culprits": []}
# ruff: noqa: E501
"""A row-parallel layer in bfloat16 adds its bias to each partial product, so the sum holds it once for each shard."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

devices = np.array(jax.devices())
mesh = Mesh(devices.reshape(-1, min(2, devices.size)), ("data", "model"))
rng = np.random.default_rng(12)
SPECS = {"up": P(None, "model"), "up_bias": P("model"), "down": P("model", None), "down_bias": P()}
SHAPES = {"up": (32, 64), "up_bias": (64,), "down": (64, 32), "down_bias": (32,)}


def load(array, spec):
    array = array.astype(jnp.bfloat16)
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, spec), lambda index: array[index])


def rms_norm(x):
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + 1e-6)).astype(x.dtype)


def feed_forward(block, x):
    hidden = jax.nn.silu(x @ block["up"] + block["up_bias"])
    partial = hidden @ block["down"] + block["down_bias"]  # HERE
    return jax.lax.psum(partial, "model")  # HERE


@jax.jit
def score(blocks, x):
    layer = jax.shard_map(feed_forward, mesh=mesh, in_specs=(SPECS, P("data")), out_specs=P("data"))
    for block in blocks:
        x = x + layer(block, rms_norm(x))
    return jax.nn.logsumexp(x.astype(jnp.float32), axis=-1).mean()


blocks = [{name: load(0.15 * rng.normal(size=SHAPES[name]), SPECS[name]) for name in SPECS} for _ in range(3)]
scores = [float(score(blocks, load(rng.normal(size=(16, 32)), P("data")))) for _ in range(4)]
print("answer", np.mean(scores))
