# case: {"command": "diff", "runtime": "jax", "ranks": 2, "devices": 1, "needs": [], "plain": "ok", "cause": ["none"], "culprits": []}
# ruff: noqa: E501
"""200 steps with weights, momentum and averaged gradients all in bfloat16. The runs drift apart by rounding alone."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

mesh = Mesh(np.array(jax.devices()), ("data",))
rng = np.random.default_rng(31)
teacher = rng.normal(size=(16, 6))


def loss_fn(params, x, labels):
    hidden = jax.nn.relu(x @ params[0])
    hidden = jax.nn.relu(hidden @ params[1])
    log_probs = jax.nn.log_softmax((hidden @ params[2]).astype(jnp.float32))
    return -jnp.take_along_axis(log_probs, labels[:, None], axis=1).mean()


@jax.jit
@jax.shard_map(mesh=mesh, in_specs=(P(), P(), P("data"), P("data")), out_specs=P(), check_vma=False)
def train_step(params, momentum, x, labels):
    loss, grads = jax.lax.pmean(jax.value_and_grad(loss_fn)(params, x, labels), "data")
    momentum = [0.9 * m + g for m, g in zip(momentum, grads)]
    return [p - 0.02 * m for p, m in zip(params, momentum)], momentum, loss


def local_part(array):
    mine = np.split(array, jax.process_count())[jax.process_index()]
    return jax.make_array_from_process_local_data(NamedSharding(mesh, P("data")), mine)


params = [(rng.normal(size=shape) / shape[0] ** 0.5).astype(jnp.bfloat16) for shape in [(16, 32), (32, 32), (32, 6)]]
momentum = [np.zeros_like(p) for p in params]
losses = []
for _ in range(200):
    x = rng.normal(size=(32, 16))
    labels = (x @ teacher).argmax(axis=1).astype(np.int32)
    params, momentum, loss = train_step(params, momentum, local_part(x.astype(jnp.bfloat16)), local_part(labels))
    losses.append(float(loss))
print("answer", np.mean(losses[-50:]))
