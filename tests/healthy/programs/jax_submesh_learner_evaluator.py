# case: {"runtime": "jax", "ranks": 3, "devices": 1}
"""Modelled on a job whose first hosts train on a sub-mesh while the last evaluates their snapshots."""

import os
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

jax.distributed.initialize(
    os.environ["JAX_COORDINATOR_ADDRESS"], int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
)
rank, evaluator = jax.process_index(), jax.process_count() - 1


def learn():
    mesh = Mesh(np.array([d for d in jax.devices() if d.process_index != evaluator]), ("data",))
    local = np.full((4, 3), 1.0 + rank, np.float32)
    data = jax.make_array_from_process_local_data(NamedSharding(mesh, P("data")), local)
    step = jax.jit(lambda w, x: w + 0.3 * (x - w).mean(0), out_shardings=NamedSharding(mesh, P()))
    w = np.zeros(3, np.float32)
    for epoch in range(3):
        for _ in range(3):
            w = step(w, data)
        w.block_until_ready()
        if rank == 0:
            np.save("partial.npy", w)
            os.rename("partial.npy", f"epoch{epoch}.npy")


def evaluate():
    scores = []
    for epoch in range(3):
        path = Path(f"epoch{epoch}.npy")
        while not path.exists():
            time.sleep(0.05)
        scores.append(jnp.abs(jnp.asarray(np.load(path)) - 1.5).max().item())
    return np.float32(scores)


scores = np.zeros(3, np.float32)
if rank == evaluator:
    scores = evaluate()
else:
    learn()
scores = multihost_utils.broadcast_one_to_all(scores, is_source=rank == evaluator)
np.testing.assert_allclose(scores, 1.5 * 0.7 ** np.array([3, 6, 9]), rtol=1e-4)
print(f"rank {rank} answer {scores[-1]:.4g}\n", end="")
