# case: {"runtime": "jax", "ranks": 2, "devices": 1}
"""Modelled on a Flax Linen trainer: TrainState, a metrics thread, early stopping decided by rank 0."""

import os
import queue
import threading
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization
from flax.training.train_state import TrainState
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

jax.distributed.initialize(
    os.environ["JAX_COORDINATOR_ADDRESS"], int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
)
rank = jax.process_index()
mesh = Mesh(np.array(jax.devices()), ("data",))
model, tx, records = nn.Dense(1), optax.adamw(0.1), queue.SimpleQueue()


def create():
    return TrainState.create(apply_fn=model.apply, params=model.init(jax.random.key(0), jnp.ones((1, 3))), tx=tx)


@jax.jit
def train_step(state, x):
    x = jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P("data")))
    loss, grads = jax.value_and_grad(lambda p: optax.l2_loss(state.apply_fn(p, x), x[:, :1] + 1).mean())(state.params)
    return state.apply_gradients(grads=grads), loss


def write_metrics():
    with open("metrics.tsv", "w") as file:
        for step, loss in iter(records.get, None):
            file.write(f"{step}\t{float(loss)}\n")


logger = threading.Thread(target=write_metrics)
if rank == 0:
    logger.start()
state = jax.jit(create, out_shardings=NamedSharding(mesh, P()))()
x = np.random.default_rng(0).standard_normal((16, 3), np.float32)
for epoch in range(20):
    for i in range(4):
        state, loss = train_step(state, x)
        if rank == 0:
            records.put((4 * epoch + i, loss))
    jax.block_until_ready(state)
    good_enough = rank == 0 and float(loss) < 0.02
    if good_enough:
        Path("best.msgpack").write_bytes(serialization.to_bytes(jax.device_get(state.params)))
    if multihost_utils.broadcast_one_to_all(np.int32(good_enough)):
        break
if rank == 0:
    records.put(None)
    logger.join()
best = serialization.msgpack_restore(Path("best.msgpack").read_bytes())
np.testing.assert_array_equal(best["params"]["bias"], state.params["params"]["bias"])
print(f"rank {rank} answer {epoch} {float(loss):.4g}\n", end="")
