from pathlib import Path

import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jax.experimental import multihost_utils


@nnx.jit
def train_step(model, optimizer, x, y):
    grads = nnx.grad(lambda m: ((m(x) - y) ** 2).mean())(model)
    optimizer.update(model, grads)


class Trainer:
    def __init__(self):
        self.model = nnx.Linear(1, 1, use_bias=False, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
        self.optimizer = nnx.Optimizer(self.model, optax.sgd(0.15), wrt=nnx.Param)
        self.checkpointer = ocp.Checkpointer(ocp.StandardCheckpointHandler())
        self.best = float("inf")

    def validate(self, x, y):
        return float(np.mean((x @ np.asarray(self.model.kernel[...]) - y) ** 2))

    def fit(self, x, y, held_out, epochs):
        for epoch in range(epochs):
            train_step(self.model, self.optimizer, x, y)  # HERE
            val_loss = self.validate(*held_out)
            if val_loss < self.best:
                self.best = val_loss
                self.checkpointer.save(Path(f"best_{epoch}").resolve(), nnx.state(self.model))  # HERE
        multihost_utils.sync_global_devices("fit done")
