# case: {"runtime": "jax", "ranks": 2, "devices": 2, "needs": [], "plain": "ok", "cause": "none", "culprits": []}
"""A while_loop with halo exchanges stops on a reduced test, so its trip count is the same everywhere.
Rank 0 alone compiles a spectrum of the gathered field, and each rank saves only the shards that it holds."""

import jax
import jax.numpy as jnp
import numpy as np
from heat import make_relaxer
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def main():
    mesh = Mesh(np.array(jax.devices()), ("x",))
    start = np.arange(16, dtype=np.float32)
    u = jax.make_array_from_callback(start.shape, NamedSharding(mesh, PartitionSpec("x")), lambda i: start[i])
    relax = make_relaxer(mesh)
    for tolerance in (1e-1, 1e-2, 1e-3):
        u = relax(u, tolerance)
        whole = multihost_utils.process_allgather(u, tiled=True)
        if jax.process_index() == 0:
            print("slowest mode", float(jnp.abs(jnp.fft.rfft(whole))[1]))
    for shard in u.addressable_shards:
        np.save(f"u_{shard.index[0].start}.npy", shard.data)
    assert np.allclose(whole, start.mean(), atol=0.05)


if __name__ == "__main__":
    main()
