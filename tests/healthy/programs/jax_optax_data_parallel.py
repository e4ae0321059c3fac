# case: {"runtime": "jax", "ranks": 2, "devices": 2}
"""Modelled on a plain data-parallel trainer: argparse, logging, per-host batches, periodic eval."""

import argparse
import logging
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from tqdm import trange

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--lr", type=float, default=0.2)
args = parser.parse_args()
jax.distributed.initialize(
    os.environ["JAX_COORDINATOR_ADDRESS"], int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
)
rank = jax.process_index()
logging.basicConfig(format=f"%(asctime)s [{rank}] %(message)s")
log = logging.getLogger("train")
log.setLevel(logging.INFO if rank == 0 else logging.WARNING)
mesh = Mesh(np.array(jax.devices()), ("data",))
rng = np.random.default_rng(100 + rank)
tx = optax.chain(optax.clip_by_global_norm(2.0), optax.sgd(optax.cosine_decay_schedule(args.lr, args.steps), 0.5))


def next_batch():
    x = rng.normal(size=(16, 4)).astype(np.float32)
    y = x @ np.float32([1, -2, 0.5, 0]) + 0.1 * rng.normal(size=16).astype(np.float32)
    return jax.make_array_from_process_local_data(NamedSharding(mesh, P("data")), (x, y))


def loss_fn(w, batch):
    return jnp.mean((batch[0] @ w - batch[1]) ** 2)


@jax.jit
def train_step(w, state, batch):
    loss, grads = jax.value_and_grad(loss_fn)(w, batch)
    updates, state = tx.update(grads, state)
    return optax.apply_updates(w, updates), state, loss


w = jax.device_put(np.zeros(4, np.float32), NamedSharding(mesh, P()))
state, held_out, evaluate = tx.init(w), next_batch(), jax.jit(loss_fn)
for step in trange(args.steps, disable=rank != 0):
    w, state, loss = train_step(w, state, next_batch())
    if step % 10 == 0:
        log.info("step %d train %.4f eval %.4f", step, loss, evaluate(w, held_out))
final = float(evaluate(w, held_out))
assert final < 0.05
print(f"rank {rank} answer {final:.4g}\n", end="")
