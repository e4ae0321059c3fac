# case: {"runtime": "jax", "ranks": 3, "devices": 1, "needs": [], "plain": "hang", "cause": "compile", "culprits": [1], "timeout": 3, "advice": "static arguments fixed", "fixes": [["3 if", "2 if"]]}
"""A static argument changes on rank 1 alone, and the new trace waits for a table that never loads."""
import functools
import threading

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

rows = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), P("data"))
x = jax.make_array_from_process_local_data(rows, np.ones(2, np.float32))


@functools.partial(jax.jit, static_argnames="order")
def energy(x, order):
    if order > 2:
        threading.Event().wait()  # HERE
    return (x**order).sum()


for step in range(3):
    result, expected = float(energy(x, order=3 if (jax.process_index(), step) == (1, 2) else 2)), 6
