# case: {"runtime": "jax", "ranks": 2, "devices": 1}
"""Modelled on an Equinox regression script that keeps EMA weights and exports them from rank 0."""

import os

import equinox as eqx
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
template = eqx.nn.MLP(1, "scalar", 8, 1, activation=jnp.tanh, key=jax.random.key(0))
model = ema = eqx.filter_shard(template, NamedSharding(mesh, P()))
grid = np.linspace(-1, 1, 32, dtype=np.float32)[:, None]
x = jax.make_array_from_callback(grid.shape, NamedSharding(mesh, P("data")), lambda index: grid[index])


def loss_fn(model, x):
    return jnp.mean((jax.vmap(model)(x) - jnp.sin(x[:, 0])) ** 2)


@eqx.filter_jit
def step(model, ema, x):
    loss, grads = eqx.filter_value_and_grad(loss_fn)(model, x)
    model = eqx.apply_updates(model, jax.tree.map(lambda g: -0.2 * g, grads))
    ema = jax.tree.map(lambda e, p: 0.8 * e + 0.2 * p if eqx.is_array(p) else p, ema, model)
    return model, ema, loss


history = []
for _ in range(30):
    model, ema, loss = step(model, ema, x)
    history.append(loss.item())
if rank == 0:
    eqx.tree_serialise_leaves("ema.eqx", ema)
multihost_utils.sync_global_devices("exported")
loaded = eqx.tree_deserialise_leaves("ema.eqx", template)
final = float(eqx.filter_jit(loss_fn)(loaded, grid))
assert final < history[0] / 4
print(f"rank {rank} answer {final:.4g}\n", end="")
