# case: {"runtime": "jax", "ranks": 3, "devices": 1, "needs": [], "plain": "error", "cause": "error", "culprits": [1], "says": ["invalid value|nan.{0,60}log|log.{0,60}nan"], "advice": "the inputs of that rank", "fixes": [["-1.0", "1.0"]], "result": ["float(out.mean())", "np.log(6) / 6"]}
"""With jax_debug_nans on, each host checks only its own shards. Rank 1 alone finds a NaN and runs
the step again op by op, with collectives that the others never issue, before it can raise."""
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

rank = jax.process_index()
rows = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), P("data"))


@jax.jit
def features(x):
    scale = jnp.mean(jnp.abs(x))
    return jnp.log(x) / scale  # HERE


with jax.debug_nans(True):
    for step in range(5):
        local = np.full(4, 2.0 + step, np.float32)
        if rank == 1 and step == 2:
            local[0] = -1.0
        batch = jax.make_array_from_process_local_data(rows, local)
        out = features(batch).block_until_ready()  # HERE
