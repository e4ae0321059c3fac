# case: {"runtime": "jax", "ranks": 3, "devices": 1, "needs": [], "plain": "hang", "cause": "absent", "culprits": [2], "says": ["elapsed\\b.{0,60}31"], "advice": "agree on the condition first", "fixes": [["elapsed > every", "jax.experimental.multihost_utils.broadcast_one_to_all(elapsed) > every"], ["import numpy as np", "import numpy as np, jax.experimental.multihost_utils"]], "result": ["float(train(w).sum())", 6]}
"""Each rank decides by its own elapsed time whether to evaluate."""
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

rank = jax.process_index()
mesh = Mesh(np.array(jax.devices()), ("data",))
rows, everywhere = NamedSharding(mesh, P("data")), NamedSharding(mesh, P())
w = jax.make_array_from_process_local_data(rows, np.ones(4, np.float32))
train = jax.jit(lambda w: w - w.mean() / 2)


def main(w, every=30.0):
    for step in range(8):
        w = train(w).block_until_ready()
        elapsed = step * (7.75 if rank == 2 else 7.25)
        if elapsed > every:  # HERE
            print("evaluation", float(jnp.abs(w).max()))  # HERE


main(w)
