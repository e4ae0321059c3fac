"""Rank 0 saves halfway through a long loop, and the others report only if they see the file."""

import sys
import time
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils


def main(corrected, steps=400):
    saved = Path("checkpoint.npy")
    if jax.process_index() == 0:
        saved.unlink(missing_ok=True)
    rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("data",)), jax.P("data"))
    weights = jax.make_array_from_process_local_data(rows, np.ones(1, np.float32))
    for step in range(steps):
        loss = float(weights.sum())
        if step == steps // 2:
            if jax.process_index() == 0:
                np.save(saved, loss)
            if corrected:
                multihost_utils.sync_global_devices("saved")
            time.sleep(0.1)  # some evaluation, which hides the race
            if saved.exists():
                print("largest", float(weights.max()))


if __name__ == "__main__":
    main(corrected=sys.argv[1:] == ["corrected"])
