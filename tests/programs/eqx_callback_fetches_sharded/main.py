# case: {"runtime": "jax", "ranks": 2, "devices": 1, "needs": ["equinox"], "plain": "error", "cause": "error", "culprits": [0], "says": ["addressable"], "fix": ["callbacks.py", "jax.device_get(losses)", "jax.device_get(losses.addressable_data(0))"]}
"""A callback that only rank 0 has fetches the per-example losses, which are sharded over both hosts.
It raises at step 2, and rank 1 is left in the next step."""

import equinox as eqx
import jax
import numpy as np
from callbacks import HardExampleLog
from jax.sharding import Mesh, NamedSharding, PartitionSpec


@eqx.filter_jit
def update(model, x):
    def objective(model):
        losses = ((jax.vmap(model)(x) - x) ** 2).sum(1)
        return losses.mean(), losses

    grads, losses = eqx.filter_grad(objective, has_aux=True)(model)
    return eqx.apply_updates(model, jax.tree.map(lambda g: -0.05 * g, grads)), losses


def fit(model, x, callbacks):
    for step in range(1, 6):
        model, losses = jax.block_until_ready(update(model, x))
        for callback in callbacks:
            callback(step, losses)  # HERE


def main():
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("batch",)), PartitionSpec("batch"))
    local = np.random.default_rng(jax.process_index()).normal(size=(6, 3)).astype(np.float32)
    model = eqx.nn.MLP(3, 3, width_size=4, depth=1, key=jax.random.key(1))
    callbacks = [HardExampleLog(every=2)] if jax.process_index() == 0 else []
    fit(model, jax.make_array_from_process_local_data(sharding, local), callbacks)


if __name__ == "__main__":
    main()
