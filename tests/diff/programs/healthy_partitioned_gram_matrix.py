# case: {"command": "diff", "runtime": "jax", "ranks": 2, "devices": 1, "needs": [], "plain": "ok", "cause": ["none"], "culprits": []}
# ruff: noqa: E501
"""Cholesky QR on a Gram kernel with custom_partitioning. Partial products are summed; Q'Q - I is rounding alone."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

mesh = Mesh(np.array(jax.devices()), ("grid",))
POINTS, ORBITALS = 256, 5
rng = np.random.default_rng(39)


@custom_partitioning
def overlap(a, b):
    return a.T @ b


def partition(mesh, arg_shapes, result_shape):
    def per_shard(a, b):
        return jax.lax.psum(a.T @ b, "grid")

    rows = NamedSharding(mesh, P("grid", None))
    return mesh, per_shard, NamedSharding(mesh, P()), (rows, rows)


overlap.def_partition(partition=partition, sharding_rule="g i, g j -> i j", reduction_factors=("g",))


@jax.jit
def iterate(orbitals):
    potential = jnp.linspace(-1, 1, POINTS)[:, None] ** 2
    smoothed = (jnp.roll(orbitals, 1, axis=0) + jnp.roll(orbitals, -1, axis=0)) / 4 + (1 - potential) * orbitals
    values = jnp.trace(overlap(orbitals, smoothed))
    factor = jnp.linalg.cholesky(overlap(smoothed, smoothed))
    orbitals = smoothed @ jnp.linalg.inv(factor).T
    return orbitals, values, overlap(orbitals, orbitals) - jnp.eye(ORBITALS)


guess = rng.normal(size=(POINTS, ORBITALS)).astype(np.float32)
orbitals = jax.make_array_from_callback(guess.shape, NamedSharding(mesh, P("grid")), lambda index: guess[index])
for _ in range(25):
    orbitals, values, defect = iterate(orbitals)
    assert float(jnp.abs(defect).max()) < 1e-4
print("answer", float(values))
