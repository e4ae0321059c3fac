# case: {"command": "diff", "runtime": "jax", "ranks": 1, "devices": 4, "needs": [], "plain": "differs", "cause": ["differs"], "culprits": []}
# ruff: noqa: E501
"""A GPipe schedule. The last stage takes the targets of the microbatch that is entering, not of the one leaving."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

mesh = Mesh(np.array(jax.devices()), ("stage",))
STAGES, LAYERS, MICROBATCHES, WIDTH = mesh.size, 4, 6, 12
rng = np.random.default_rng(13)
weights = (np.eye(WIDTH) + rng.normal(size=(LAYERS, WIDTH, WIDTH)) / 8).astype(np.float32)
weights = jax.device_put(weights, NamedSharding(mesh, P("stage")))


@jax.shard_map(mesh=mesh, in_specs=(P("stage"), P(), P()), out_specs=P())
def pipeline_loss(my_layers, inputs, targets):
    stage = jax.lax.axis_index("stage")

    def tick(received, t):
        x = jnp.where(stage == 0, inputs[t % MICROBATCHES], received)
        for w in my_layers:
            x = jnp.tanh(x @ w)
        wanted = targets[t % MICROBATCHES]  # HERE
        error = jnp.mean((x - wanted) ** 2)  # HERE
        counts = (stage == STAGES - 1) & (t >= STAGES - 1)
        sent = jax.lax.ppermute(x, "stage", [(i, (i + 1) % STAGES) for i in range(STAGES)])
        return sent, jnp.where(counts, error, 0.0)

    empty = jax.lax.pcast(jnp.zeros(inputs.shape[1:]), "stage", to="varying")
    _, errors = jax.lax.scan(tick, empty, jnp.arange(MICROBATCHES + STAGES - 1))
    return jax.lax.psum(errors.sum(), "stage") / MICROBATCHES


@jax.jit
def train(weights, inputs, targets):
    loss, grads = jax.value_and_grad(pipeline_loss)(weights, inputs, targets)
    return weights - 0.2 * grads, loss


for _ in range(4):
    inputs = rng.normal(size=(MICROBATCHES, 4, WIDTH)).astype(np.float32)
    weights, loss = train(weights, inputs, 0.5 * np.sign(inputs))
print("answer", float(loss))
