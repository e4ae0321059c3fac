# case: {"runtime": "jax", "ranks": 3, "devices": 1, "needs": ["flax", "optax", "orbax.checkpoint"], "plain": "hang", "cause": "absent", "culprits": [2], "says": ["val_loss"], "fix": ["trainer.py", "val_loss = self.validate(*held_out)", "val_loss = float(multihost_utils.process_allgather(self.validate(*held_out)).mean())"]}
"""Each host keeps the best checkpoint by its own validation loss. On rank 2 that loss stops improving,
so it trains on while its peers enter Orbax's save."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from trainer import Trainer


def main():
    by_row = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), PartitionSpec("data"))
    x = np.random.default_rng(jax.process_index()).choice([-1.0, 1.0], (8, 1)).astype(np.float32)
    batch = jax.make_array_from_process_local_data(by_row, x)
    site_gain = (1.0, 1.1, 0.5)[jax.process_index()]
    Trainer().fit(batch, batch, held_out=(x, site_gain * x), epochs=4)


if __name__ == "__main__":
    main()
