# case: {"command": "diff", "runtime": "jax", "ranks": 2, "devices": 1, "needs": [], "plain": "differs", "cause": ["differs"], "culprits": []}
# ruff: noqa: E501
"""Each example's dropout key is folded from its row in the shard, not in the batch, so all shards drop alike."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

mesh = Mesh(np.array(jax.devices()), ("batch",))
rng = np.random.default_rng(11)
KEEP = 0.8


def to_devices(array):
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, P("batch")), lambda index: array[index])


def shard_loss(params, key, images, labels):
    hidden = jax.nn.relu(images @ params["w1"])
    example_keys = jax.vmap(lambda row: jax.random.fold_in(key, row))(jnp.arange(len(images)))  # HERE
    mask = jax.vmap(lambda k: jax.random.bernoulli(k, KEEP, hidden.shape[1:]))(example_keys)  # HERE
    hidden = jnp.where(mask, hidden / KEEP, 0.0)  # HERE
    log_probs = jax.nn.log_softmax(hidden @ params["w2"])
    return jax.lax.pmean(-jnp.mean(jnp.sum(log_probs * jax.nn.one_hot(labels, 5), axis=1)), "batch")


loss_fn = jax.shard_map(shard_loss, mesh=mesh, in_specs=(P(), P(), P("batch"), P("batch")), out_specs=P())


@jax.jit
def update(params, step, images, labels):
    key = jax.random.fold_in(jax.random.key(0), step)
    loss, grads = jax.value_and_grad(loss_fn)(params, key, images, labels)
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), loss


params = {"w1": rng.normal(size=(20, 48)).astype(np.float32) / 4, "w2": rng.normal(size=(48, 5)).astype(np.float32) / 7}
for step in range(6):
    images = rng.normal(size=(24, 20)).astype(np.float32)
    labels = images[:, :5].argmax(axis=1).astype(np.int32)
    params, loss = update(params, step, to_devices(images), to_devices(labels))
print("answer", float(loss))
