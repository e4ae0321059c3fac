# case: {"runtime": "jax", "ranks": 3, "devices": 1, "needs": [], "plain": "hang", "cause": "cycle", "culprits": [], "advice": "in one agreed order", "fixes": [["in pairs:", "in sorted(map(sorted, pairs)):"]]}
"""Each rank first reduces with its right neighbour, which is itself busy with its own."""
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

rank = jax.process_index()
pairs = [(rank, (rank + 1) % 3), (rank, (rank - 1) % 3)]
result, expected = 0, 8
for pair in pairs:
    mesh = Mesh(np.array([device for device in jax.devices() if device.process_index in pair]), ("pair",))
    x = jax.make_array_from_process_local_data(NamedSharding(mesh, P("pair")), np.ones(2, np.float32))
    result += float(x.sum())  # HERE
