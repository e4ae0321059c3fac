# case: {"runtime": "jax", "ranks": 3, "devices": 1, "needs": [], "plain": "error", "cause": "values", "culprits": [1], "says": ["2,?000|77"], "advice": "fill all of its elements", "fixes": [["= 77", "= 0"]], "result": ["int(on_device.sum())", 14]}
"""A buffer that is reused without clearing is filled only at its start and put on all devices.
Rank 1 has leftovers in the padding, so JAX's equality check raises on every rank."""
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

rank = jax.process_index()
everywhere = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), P())
slots = np.zeros(4096, np.int32)
if rank == 1:
    slots[2000:2004] = 77  # what np.empty may hold
slots[:5] = [3, 1, 4, 1, 5]
on_device = jax.device_put(slots, everywhere)  # HERE
print(int(on_device[:5].sum()))
