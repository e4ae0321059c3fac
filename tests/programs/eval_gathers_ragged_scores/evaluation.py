from dataclasses import dataclass

import jax
import numpy as np
from jax.experimental import multihost_utils


@jax.jit
def predict(weights, x):
    return jax.nn.sigmoid(x @ weights)


@dataclass
class Evaluator:
    weights: np.ndarray

    def __call__(self, examples):
        hosts = jax.process_count()
        mine = np.array_split(examples, hosts)[jax.process_index()]
        scores = np.asarray(predict(self.weights, mine))
        return multihost_utils.process_allgather(scores, tiled=True)  # HERE
