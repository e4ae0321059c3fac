# case: {"runtime": "jax", "ranks": 3, "devices": 1, "needs": ["optax"], "plain": "hang", "cause": "program", "culprits": [2], "says": ["constant|baked"], "fix": ["config.py", "self.epochs * local_examples // self.batch", "self.steps"]}
"""The cosine schedule's length comes from the host's own shard, which is shorter on rank 2.
That number is baked into the training step, so rank 2 compiles another program."""

import jax
import numpy as np
import optax
from config import Config
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def build_step(tx):
    @jax.jit
    def step(w, opt_state, x):
        loss, grad = jax.value_and_grad(lambda w: optax.l2_loss(x @ w, x.sum(1)).mean())(w)  # HERE
        updates, opt_state = tx.update(grad, opt_state)
        return optax.apply_updates(w, updates), opt_state, loss

    return step


def main(config):
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), PartitionSpec("data"))
    dataset = np.random.default_rng(0).normal(size=(100, 3)).astype(np.float32)
    shard = dataset[40 * jax.process_index() :][:40]
    tx = config.optimizer(len(shard))
    w = np.zeros(3, np.float32)
    opt_state, step = tx.init(w), build_step(tx)
    for i in range(config.steps):
        rows = shard.take(range(i * config.batch, (i + 1) * config.batch), axis=0, mode="wrap")
        w, opt_state, loss = step(w, opt_state, jax.make_array_from_process_local_data(sharding, rows))  # HERE
        print(i, float(loss))


if __name__ == "__main__":
    main(Config())
