# case: {"command": "diff", "runtime": "jax", "ranks": 2, "devices": 1, "needs": [], "plain": "differs", "cause": ["differs"], "culprits": []}
# ruff: noqa: E501
"""N-body forces are summed in one block for each device. The last block overruns, and its clamped slice overlaps."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

mesh = Mesh(np.array(jax.devices()), ("stars",))
SOURCES, TRACERS, DT = 101, 32, 0.05
BLOCK = -(-SOURCES // jax.device_count())
rng = np.random.default_rng(24)
sources = rng.normal(size=(SOURCES, 3)).astype(np.float32)


def tracers(values):
    values = values.astype(np.float32)
    return jax.make_array_from_callback(values.shape, NamedSharding(mesh, P("stars")), lambda index: values[index])


def acceleration(position, sources):
    def add_block(block, total):
        near = jax.lax.dynamic_slice_in_dim(sources, block * BLOCK, BLOCK)  # HERE
        separation = near[None] - position[:, None]
        weight = (jnp.sum(separation**2, axis=-1, keepdims=True) + 0.1) ** -1.5
        return total + jnp.sum(weight * separation, axis=1) / SOURCES  # HERE

    return jax.lax.fori_loop(0, jax.device_count(), add_block, jnp.zeros_like(position))  # HERE


@jax.jit
def leapfrog(position, velocity, sources):
    position = position + 0.5 * DT * velocity
    velocity = velocity + DT * acceleration(position, sources)
    return position + 0.5 * DT * velocity, velocity


position, velocity = tracers(rng.normal(size=(TRACERS, 3))), tracers(0.1 * rng.normal(size=(TRACERS, 3)))
for _ in range(20):
    position, velocity = leapfrog(position, velocity, sources)
print("answer", float(jnp.sum(velocity**2) / 2))
