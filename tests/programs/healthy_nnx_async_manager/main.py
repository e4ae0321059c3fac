# case: {"runtime": "jax", "ranks": 3, "devices": 1, "needs": ["flax", "optax", "orbax.checkpoint"], "plain": "ok", "cause": "none", "culprits": []}
"""Checkpoints are written and pruned on background threads while training goes on, and only rank 0 logs.
Every rank calls the manager at every step, so all is in order."""

from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from model import Autoencoder, train_step


def main():
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), PartitionSpec("data"))
    local = np.random.default_rng(jax.process_index()).normal(size=(8, 4)).astype(np.float32)
    x = jax.make_array_from_process_local_data(sharding, local)
    model = Autoencoder(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    options = ocp.CheckpointManagerOptions(save_interval_steps=3, max_to_keep=2)
    with ocp.CheckpointManager(Path("checkpoints").resolve(), options=options) as manager:
        for step in range(7):
            loss = train_step(model, optimizer, x)
            manager.save(step, args=ocp.args.StandardSave(nnx.state(model)))
            if jax.process_index() == 0:
                print(step, float(loss))
        manager.wait_until_finished()
        restored = manager.restore(6, args=ocp.args.StandardRestore(nnx.state(model)))
    assert np.array_equal(restored["encode"]["kernel"][...], model.encode.kernel[...])


if __name__ == "__main__":
    main()
