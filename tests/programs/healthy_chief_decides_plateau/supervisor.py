import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils


class Supervisor:
    def __init__(self, truth):
        self.truth = truth

    def decide(self, w):
        lr, stop = 0.0, 0
        if jax.process_index() == 0:
            error = float(jnp.linalg.norm(jnp.asarray(w) - self.truth))
            lr, stop = 0.6 if error > 0.3 else 0.3, int(error < 0.01)
        return multihost_utils.broadcast_one_to_all({"lr": np.float32(lr), "stop": np.int32(stop)})
