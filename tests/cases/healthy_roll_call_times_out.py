# case: {"runtime": "jax", "ranks": 3, "devices": 1, "needs": [], "plain": "ok", "cause": "none", "culprits": []}
"""A roll call with a 1 s limit, which rank 0 sits out. The others catch the timeout and all meet
at the next barrier."""
import jax
from jax._src import distributed

client, rank = distributed.global_state.client, jax.process_index()
complete = False
if rank > 0:
    try:
        client.wait_at_barrier("roll call", 1000)
        complete = True
    except jax.errors.JaxRuntimeError:
        pass
client.wait_at_barrier("carry on", 30_000)
result, expected = int(complete), 0
