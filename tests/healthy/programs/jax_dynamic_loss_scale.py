# case: {"runtime": "jax", "ranks": 2, "devices": 1}
"""Modelled on float16 training with dynamic loss scaling, where early overflows skip the update."""

import os
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


class State(NamedTuple):
    w: jax.Array
    scale: jax.Array
    skipped: jax.Array


jax.distributed.initialize(
    os.environ["JAX_COORDINATOR_ADDRESS"], int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
)
rank = jax.process_index()
mesh = Mesh(np.array(jax.devices()), ("data",))


@jax.jit
def step(state, x):
    def scaled_loss(w):
        prediction = x @ w.astype(jnp.float16)
        return jnp.mean((prediction.astype(jnp.float32) - x.sum(1, dtype=jnp.float32)) ** 2) * state.scale

    grads = jax.grad(scaled_loss)(state.w) / state.scale
    finite = jnp.isfinite(grads).all()
    new = jax.lax.cond(
        finite,
        lambda: state._replace(w=state.w - 0.2 * grads),
        lambda: state._replace(scale=state.scale / 4, skipped=state.skipped + 1),
    )
    return new, jnp.linalg.norm(grads)


state = jax.device_put(State(np.zeros(4, np.float32), np.float32(2**20), np.int32(0)), NamedSharding(mesh, P()))
rng = np.random.default_rng(rank)
for i in range(25):
    x = jax.make_array_from_process_local_data(
        NamedSharding(mesh, P("data")), rng.normal(size=(16, 4)).astype(np.float16)
    )
    state, grad_norm = step(state, x)
    if rank == 0 and not np.isfinite(grad_norm):
        print(f"step {i}: overflow, scale is now {float(state.scale):g}")
exported = np.asarray(state.w.astype(jnp.bfloat16)).astype(np.float32)
assert 0 < int(state.skipped) < 10
np.testing.assert_allclose(exported, 1, atol=0.02)
print(f"rank {rank} answer {int(state.skipped)} {float(state.scale):.4g}\n", end="")
