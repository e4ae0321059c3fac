# case: {"runtime": "jax", "ranks": 2, "devices": 1}
"""Modelled on a Flax NNX classifier with batch norm, dropout, metrics and train/eval modes."""

import os

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

jax.distributed.initialize(
    os.environ["JAX_COORDINATOR_ADDRESS"], int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
)
rank = jax.process_index()
mesh = Mesh(np.array(jax.devices()), ("batch",))


class Net(nnx.Module):
    def __init__(self, rngs):
        self.hidden = nnx.Linear(4, 8, rngs=rngs)
        self.norm = nnx.BatchNorm(8, momentum=0.5, rngs=rngs)
        self.drop = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(8, 2, rngs=rngs)

    def __call__(self, x):
        return self.head(self.drop(nnx.relu(self.norm(self.hidden(x)))))


@nnx.jit
def create():
    model = Net(nnx.Rngs(0))
    return model, nnx.Optimizer(model, optax.sgd(0.5), wrt=nnx.Param)


@nnx.jit
def train_step(model, optimizer, x, y):
    def loss_fn(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()

    optimizer.update(model, nnx.grad(loss_fn)(model))


@nnx.jit
def eval_step(model, metric, x, y):
    metric.update(logits=model(x), labels=y)


def batches(seed, count):
    rng = np.random.default_rng([seed, rank])
    for _ in range(count):
        y = rng.integers(2, size=16, dtype=np.int32)
        x = (rng.normal(size=(16, 4)) + 2 * y[:, None]).astype(np.float32)
        yield jax.make_array_from_process_local_data(NamedSharding(mesh, P("batch")), (x, y))


with jax.set_mesh(mesh):
    model, optimizer = create()
for x, y in batches(1, 12):
    train_step(model, optimizer, x, y)
model.eval()
metric = nnx.metrics.Accuracy()
for x, y in batches(2, 2):
    eval_step(model, metric, x, y)
accuracy = float(metric.compute())
assert accuracy > 0.85
print(f"rank {rank} answer {accuracy:.4g}\n", end="")
