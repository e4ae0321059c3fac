# case: {"runtime": "jax", "ranks": 3, "devices": 1, "needs": ["flax", "optax"], "plain": "hang", "cause": "blocked", "culprits": [0], "says": ["flush"], "timeout": 4, "fix": ["metrics.py", "threading.Lock()", "threading.RLock()"]}
"""Rank 0's metric writer flushes a full buffer while it holds its own lock, and the flush takes the lock again.
The others wait for it in the next training step."""

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from metrics import MetricWriter


@nnx.jit
def train_step(model, optimizer, x):
    loss, grads = nnx.value_and_grad(lambda m: optax.l2_loss(m(x), x).mean())(model)
    optimizer.update(model, grads)
    return loss


def main():
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), PartitionSpec("data"))
    rng = np.random.default_rng(jax.process_index())
    model = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    writer = MetricWriter("metrics.jsonl") if jax.process_index() == 0 else None
    for step in range(8):
        x = jax.make_array_from_process_local_data(sharding, rng.normal(size=(4, 4)).astype(np.float32))
        loss = float(train_step(model, optimizer, x))
        if writer:
            writer.write(step=step, loss=loss)  # HERE


if __name__ == "__main__":
    main()
