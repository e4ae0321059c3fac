# case: {"command": "diff", "runtime": "jax", "ranks": 2, "devices": 1, "needs": ["flax"], "plain": "ok", "cause": ["none"], "culprits": []}
# ruff: noqa: E501
"""Flax NNX with batch norm, dropout and AdamW on sharded data. All statistics are of the global batch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

mesh = Mesh(np.array(jax.devices()), ("data",))
BATCH, CLASSES = 32, 4
HOST_BATCH = BATCH // jax.process_count()
rng = np.random.default_rng(50)


class Classifier(nnx.Module):
    def __init__(self, rngs):
        self.hidden = nnx.Linear(12, 32, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(32, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(32, CLASSES, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(nnx.gelu(self.norm(self.hidden(x)))))


def balanced_loss(model, x, labels):
    losses = optax.softmax_cross_entropy_with_integer_labels(model(x), labels)
    frequency = jax.nn.one_hot(labels, CLASSES).sum(axis=0) / len(labels)
    return jnp.mean(losses * jnp.exp(-frequency[labels]))


@nnx.jit
def create():
    model = Classifier(nnx.Rngs(0))
    return model, nnx.Optimizer(model, optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2)), wrt=nnx.Param)


@nnx.jit
def train_step(model, optimizer, x, labels):
    loss, grads = nnx.value_and_grad(balanced_loss)(model, x, labels)
    optimizer.update(model, grads)
    return loss


def next_batch():
    x = rng.normal(size=(BATCH, 12)).astype(np.float32)
    labels = (x[:, :CLASSES] + np.linspace(1, 0, CLASSES)).argmax(axis=1).astype(np.int32)
    mine = slice(jax.process_index() * HOST_BATCH, (jax.process_index() + 1) * HOST_BATCH)
    return [jax.make_array_from_process_local_data(NamedSharding(mesh, P("data")), a[mine]) for a in (x, labels)]


with jax.set_mesh(mesh):
    model, optimizer = create()
for _ in range(12):
    loss = train_step(model, optimizer, *next_batch())
model.eval()
print("answer", float(nnx.jit(balanced_loss)(model, *next_batch())))
