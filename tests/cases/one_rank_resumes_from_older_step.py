# case: {"runtime": "jax", "ranks": 3, "devices": 1, "needs": [], "plain": "hang", "cause": "values", "culprits": [1], "says": ["\\bstep\\b"], "advice": "broadcast_one_to_all", "fixes": [["max(saved_steps)", "int(multihost_utils.broadcast_one_to_all(max(saved_steps)))"], ["import numpy as np", "import numpy as np; from jax.experimental import multihost_utils"]], "result": ["first", 6]}
"""Each host resumes from the newest checkpoint that it can see. Rank 1's last save failed, so it
resumes two steps earlier. All steps pair up with the wrong step, and the job hangs only at the end.
The fault is the step number, in the first launch; `absent` on the last steps is only the symptom."""
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

rank = jax.process_index()
rows = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), P("data"))
saved_steps = [2, 4] if rank == 1 else [2, 4, 6]
first = max(saved_steps)  # HERE
w = jax.make_array_from_process_local_data(rows, np.full(4, 1.0 / first, np.float32))


@jax.jit
def train(w, step):
    return w - jnp.mean(w) / (1.0 + step)


for step in range(first, 12):  # HERE
    w = train(w, step).block_until_ready()  # HERE
