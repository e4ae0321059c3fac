# case: {"command": "diff", "runtime": "jax", "ranks": 1, "devices": 4, "needs": [], "plain": "ok", "cause": ["none"], "culprits": []}
# ruff: noqa: E501
"""More stages mean more ticks, and idle stages compute on leftovers. None of that reaches the outputs or gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

mesh = Mesh(np.array(jax.devices()), ("pipe",))
LAYERS, CHUNKS, WIDTH = 8, 4, 16
rng = np.random.default_rng(35)
optimizer = optax.sgd(0.05, momentum=0.9)


@jax.checkpoint
def run_stage(layers, x):
    return jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, layers)[0]


def schedule(layers, chunks):
    stage, stages = jax.lax.axis_index("pipe"), jax.lax.axis_size("pipe")

    def tick(buffer, t):
        x = run_stage(layers, jnp.where(stage == 0, chunks[jnp.minimum(t, CHUNKS - 1)], buffer))
        return jax.lax.ppermute(x, "pipe", [(i, (i + 1) % stages) for i in range(stages)]), x

    idle = jax.lax.pcast(jnp.ones(chunks.shape[1:]), "pipe", to="varying")
    _, produced = jax.lax.scan(tick, idle, jnp.arange(CHUNKS + stages - 1))
    return jax.lax.psum(jnp.where(stage == stages - 1, produced[stages - 1 :], 0.0), "pipe")


def loss_fn(layers, x):
    pipeline = jax.shard_map(schedule, mesh=mesh, in_specs=(P("pipe"), P()), out_specs=P())
    out = pipeline(layers, x.reshape(CHUNKS, -1, WIDTH)).reshape(x.shape)
    return optax.huber_loss(out, -x).mean()


@jax.jit
def train(layers, state, x):
    loss, grads = jax.value_and_grad(loss_fn)(layers, x)
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(layers, updates), state, loss


layers = (rng.normal(size=(LAYERS, WIDTH, WIDTH)) / 10).astype(np.float32)
layers = jax.device_put(layers, NamedSharding(mesh, P("pipe")))
state = optimizer.init(layers)
for _ in range(6):
    layers, state, loss = train(layers, state, rng.normal(size=(16, WIDTH)).astype(np.float32))
print("answer", float(loss))
