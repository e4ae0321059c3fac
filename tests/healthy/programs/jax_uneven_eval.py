# case: {"runtime": "jax", "ranks": 3, "devices": 1}
"""Modelled on an evaluation loop over unequal host shards, padded until every host runs dry."""

import os

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

jax.distributed.initialize(
    os.environ["JAX_COORDINATOR_ADDRESS"], int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
)
rank = jax.process_index()
mesh = Mesh(np.array(jax.devices()), ("data",))
BATCH, SIZES = 4, [13, 3, 8]


def load(host):
    return np.random.default_rng(host).normal(size=(SIZES[host], 5)).astype(np.float32)


@jax.jit
def eval_step(logits, mask):
    nll = -jax.nn.log_softmax(logits)[:, 0]
    return jnp.where(mask, nll, 0).sum(), mask.sum()


examples = load(rank)
total = count = offset = 0
while True:
    chunk = examples[offset : offset + BATCH]
    offset += BATCH
    if not multihost_utils.process_allgather(np.array(len(chunk) > 0)).any():
        break
    if len(chunk):
        local = np.pad(chunk, ((0, BATCH - len(chunk)), (0, 0))), np.arange(BATCH) < len(chunk)
        batch = multihost_utils.host_local_array_to_global_array(local, mesh, P("data"))
        nll, seen = eval_step(*batch)
    else:
        filler = np.zeros((BATCH, 5), np.float32), np.zeros(BATCH, bool)
        nll, seen = eval_step(*jax.make_array_from_process_local_data(NamedSharding(mesh, P("data")), filler))
    total, count = total + float(nll), count + int(seen)
everything = np.concatenate([load(host) for host in range(3)])
assert count == sum(SIZES)
assert np.isclose(total, (np.log(np.exp(everything).sum(1)) - everything[:, 0]).sum(), rtol=1e-4)
print(f"rank {rank} answer {count} {total / count:.4g}\n", end="")
