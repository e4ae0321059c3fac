# case: {"runtime": "jax", "ranks": 2, "devices": 2}
"""Modelled on an older pmap trainer: replicated state, per-device noise keys and pmean gradients."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils


@functools.partial(jax.pmap, axis_name="batch")
def train_step(params, key, x):
    key, noise_key = jax.random.split(key)
    noisy = x + 0.1 * jax.random.normal(noise_key, x.shape)
    loss, grads = jax.value_and_grad(lambda p: jnp.mean((noisy * p["scale"] + p["bias"] - x) ** 2))(params)
    loss, grads = jax.lax.pmean((loss, grads), "batch")
    return jax.tree.map(lambda p, g: p - 0.3 * g, params, grads), key, loss


def unreplicate(tree):
    return jax.tree.map(lambda leaf: leaf[0], jax.device_get(tree))


def main():
    jax.distributed.initialize(
        os.environ["JAX_COORDINATOR_ADDRESS"], int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
    )
    rank, local = jax.process_index(), jax.local_device_count()
    params = {"scale": np.zeros(local, np.float32), "bias": np.ones(local, np.float32)}
    keys = jax.random.split(jax.random.fold_in(jax.random.PRNGKey(0), rank), local)
    rng = np.random.RandomState(rank)
    for step in range(15):
        batch = rng.randn(16).astype(np.float32).reshape(local, -1)
        params, keys, loss = train_step(params, keys, batch)
        if rank == 0 and step % 5 == 0:
            print(f"step {step} loss {unreplicate(loss):.3f}")
    final = unreplicate(params)
    multihost_utils.assert_equal(final, "replicas drifted")
    assert abs(final["scale"] - 1) < 0.1
    print(f"rank {rank} answer {final['scale']:.4g}\n", end="")


if __name__ == "__main__":
    main()
