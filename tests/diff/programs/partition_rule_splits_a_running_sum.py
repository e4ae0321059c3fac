# case: {"command": "diff", "runtime": "jax", "ranks": 2, "devices": 1, "needs": [], "plain": "differs", "cause": ["differs"], "culprits": []}
# ruff: noqa: E501
"""A kernel for optical depth has a custom_partitioning that lets its axis of integration be split, with no carry."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

mesh = Mesh(np.array(jax.devices()), ("height",))
layers = NamedSharding(mesh, P("height", None))
LEVELS, BANDS = 48, 6


def integrate(extinction):
    return jnp.cumsum(extinction, axis=0) / LEVELS  # HERE


def partition(mesh, arg_shapes, result_shape):
    sharding = arg_shapes[0].sharding
    return mesh, integrate, sharding, (sharding,)  # HERE


optical_depth = custom_partitioning(integrate)
optical_depth.def_partition(partition=partition, sharding_rule="level band -> level band")


@jax.jit
def relax(temperature):
    extinction = jnp.sqrt(temperature) * jnp.linspace(0.5, 3.0, BANDS)
    depth = optical_depth(extinction)  # HERE
    heating = jnp.mean(extinction * jnp.exp(-depth), axis=1, keepdims=True)
    return temperature + 0.05 * (heating - temperature**4)


profile = np.linspace(0.7, 1.1, LEVELS, dtype=np.float32)[:, None]
temperature = jax.make_array_from_callback(profile.shape, layers, lambda index: profile[index])
for _ in range(10):
    temperature = relax(temperature)
print("answer", float(temperature.mean()))
