# case: {"runtime": "jax", "ranks": 3, "devices": 1}
"""Modelled on federated averaging: hosts take unequal numbers of local steps, then average weights."""

import os

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

jax.distributed.initialize(
    os.environ["JAX_COORDINATOR_ADDRESS"], int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
)
rank = jax.process_index()
rng = np.random.default_rng(rank)
size = 10 + 7 * rank
x = jnp.asarray(rng.normal(size=(size, 3)).astype(np.float32))
truth = np.float32([2, -1, 0.5])
y = jnp.asarray(np.asarray(x) @ truth + 0.05 * rng.normal(size=size).astype(np.float32))


@jax.jit
def local_step(w, x, y):
    return w - 0.2 * jax.grad(lambda w: jnp.mean((x @ w - y) ** 2))(w)


w = multihost_utils.broadcast_one_to_all(rng.normal(size=3).astype(np.float32))
for round_number in range(5):
    local = w
    for _ in range(2 + 2 * rank):
        local = local_step(local, x, y)
    reports = multihost_utils.process_allgather({"delta": np.asarray(local) - w, "size": np.int32(size)})
    w = w + np.average(reports["delta"], axis=0, weights=reports["size"]).astype(np.float32)
    with open(f"client{rank}.csv", "a") as file:
        file.write(f"{round_number},{np.abs(reports['delta'][rank]).max()}\n")
multihost_utils.assert_equal(w)
np.testing.assert_allclose(w, truth, atol=0.1)
print(f"rank {rank} answer {w[0]:.4g} {w[1]:.4g} {w[2]:.4g}\n", end="")
