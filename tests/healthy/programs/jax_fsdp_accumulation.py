# case: {"runtime": "jax", "ranks": 2, "devices": 2}
"""Modelled on an FSDP trainer: gathered weights, scattered gradients, microbatches, AOT compilation."""

import dataclasses
import os

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class State:
    w: jax.Array
    momentum: jax.Array


jax.distributed.initialize(
    os.environ["JAX_COORDINATOR_ADDRESS"], int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
)
rank = jax.process_index()
mesh = Mesh(np.array(jax.devices()), ("fsdp",))
sharded = NamedSharding(mesh, P("fsdp"))


@jax.checkpoint
def loss_fn(w, x):
    prediction = jnp.dot(x.astype(jnp.bfloat16), w.astype(jnp.bfloat16), preferred_element_type=jnp.float32)
    return jnp.mean((prediction - x.sum(-1)) ** 2)


def update(state, x):
    w = lax.all_gather(state.w, "fsdp", tiled=True)
    losses, grads = lax.map(lambda micro: jax.value_and_grad(loss_fn)(w, micro), x.reshape(2, -1, 8))
    grad = lax.psum_scatter(grads.mean(0), "fsdp", tiled=True) / mesh.size
    momentum = 0.5 * state.momentum + grad
    return State(state.w - 0.1 * momentum, momentum), lax.pmean(losses.mean(), "fsdp")


state = jax.jit(lambda: State(jnp.zeros(8), jnp.zeros(8)), out_shardings=sharded)()
step = jax.jit(jax.shard_map(update, mesh=mesh, in_specs=P("fsdp"), out_specs=(P("fsdp"), P())), donate_argnums=0)
lowered = step.lower(state, jax.ShapeDtypeStruct((32, 8), jnp.float32, sharding=sharded))
if rank == 0:
    with open("step.mlir", "w") as file:
        file.write(lowered.as_text())
compiled = lowered.compile()
rng, losses = np.random.default_rng(rank), []
for i in range(6):
    with jax.profiler.StepTraceAnnotation("train", step_num=i):
        batch = jax.make_array_from_process_local_data(sharded, rng.standard_normal((16, 8), np.float32))
        state, loss = compiled(state, batch)
        losses.append(float(loss))
assert losses[-1] < losses[0] / 5
print(f"rank {rank} answer {losses[-1]:.4g}\n", end="")
