# case: {"runtime": "jax", "ranks": 3, "devices": 1}
"""Modelled on a finite-difference solver: shard_map, ppermute halos, and a scanned time loop."""

import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

jax.distributed.initialize(
    os.environ["JAX_COORDINATOR_ADDRESS"], int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
)
n = jax.device_count()
mesh = Mesh(np.array(jax.devices()), ("x",))


@partial(jax.jit, donate_argnums=0)
@partial(jax.shard_map, mesh=mesh, in_specs=P("x"), out_specs=(P("x"), P()))
def advance(u):
    def step(u, _):
        left = lax.ppermute(u[-1:], "x", [(i, (i + 1) % n) for i in range(n)])
        right = lax.ppermute(u[:1], "x", [(i, (i - 1) % n) for i in range(n)])
        padded = jnp.concatenate([left, u, right])
        return u + 0.25 * (padded[2:] - 2 * u + padded[:-2]), None

    u, _ = lax.scan(step, u, length=5)
    return u, lax.psum(u.sum(), "x")


reference = np.zeros(8 * n, np.float32)
reference[6:10] = 1
u = jax.make_array_from_callback(reference.shape, NamedSharding(mesh, P("x")), lambda i: reference[i].copy())
for frame in range(4):
    u, heat = advance(u)
    assert abs(float(heat) - 4) < 1e-4
    np.save(f"frame{frame}_{jax.process_index()}.npy", u.addressable_data(0))
for _ in range(20):
    reference = 0.5 * reference + 0.25 * (np.roll(reference, 1) + np.roll(reference, -1))
(shard,) = u.addressable_shards
np.testing.assert_allclose(shard.data, reference[shard.index], atol=1e-5)
print(f"rank {jax.process_index()} answer {float(shard.data.sum()):.4g}\n", end="")
