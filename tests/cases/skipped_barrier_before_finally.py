# case: {"runtime": "jax", "ranks": 3, "devices": 1, "needs": [], "plain": "error", "cause": "absent", "culprits": [0], "says": ["shards written"], "never": ["network"], "advice": "Every rank must make the same calls", "fixes": [["if rank > 0:", "if True:"]], "result": ["jax.process_count()", 3]}
"""Rank 0 skips a barrier, and all ranks meet at another one in a `finally`."""
import jax
from jax._src import distributed

client, rank = distributed.global_state.client, jax.process_index()
try:
    if rank > 0:
        client.wait_at_barrier("shards written", 5000)  # HERE
finally:
    client.wait_at_barrier("clean up", 30_000)  # HERE
