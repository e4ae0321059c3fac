# case: {"runtime": "jax", "ranks": 3, "devices": 1, "needs": [], "plain": "hang", "cause": "program", "culprits": [1], "advice": "in one order, on all ranks", "fixes": [["-1 if jax.process_index() == 1 else 1", "1"]]}
"""Rank 1 lists the devices backwards. The instructions are the same, but not the devices that run them."""
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

devices = jax.devices()[:: -1 if jax.process_index() == 1 else 1]
rows = NamedSharding(Mesh(np.array(devices), ("data",)), P("data"))
x = jax.make_array_from_process_local_data(rows, np.ones(2, np.float32))
result, expected = float(x.sum()), 6  # HERE
