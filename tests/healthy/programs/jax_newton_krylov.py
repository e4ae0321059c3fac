# case: {"runtime": "jax", "ranks": 2, "devices": 1}
"""Modelled on a float64 scientific solver: eager Newton iterations around a sharded CG solve."""

import os

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.sparse.linalg import cg
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

jax.config.update("jax_enable_x64", True)
jax.distributed.initialize(
    os.environ["JAX_COORDINATOR_ADDRESS"], int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
)
rank = jax.process_index()
rows = NamedSharding(Mesh(np.array(jax.devices()), ("rows",)), P("rows"))
N = 16
matrix = 3 * np.eye(N) - np.eye(N, k=1) - np.eye(N, k=-1)
exact = np.sin(np.linspace(0, 3, N))


def distribute(array):
    index_of = rows.addressable_devices_indices_map(array.shape)
    pieces = [jax.device_put(array[index], device) for device, index in index_of.items()]
    return jax.make_array_from_single_device_arrays(array.shape, rows, pieces)


@jax.jit
def newton_direction(a, u, residual):
    return cg(lambda v: a @ v + 3 * u**2 * v, -residual, tol=1e-10, maxiter=N)[0]


a, b, u = distribute(matrix), distribute(matrix @ exact + exact**3), distribute(np.zeros(N))
for iteration in range(20):
    residual = a @ u + u**3 - b
    norm = jnp.linalg.norm(residual)
    if rank == 0:
        print(f"newton {iteration}: {norm:.1e}")
    if norm < 1e-8:
        break
    u = u + newton_direction(a, u, residual)
else:
    raise RuntimeError("no convergence")
for shard in u.addressable_shards:
    np.testing.assert_allclose(shard.data, exact[shard.index], atol=1e-7)
print(f"rank {rank} answer {iteration} {float(u.sum()):.4g}\n", end="")
jax.distributed.shutdown()
