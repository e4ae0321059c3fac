# case: {"runtime": "jax", "ranks": 3, "devices": 1, "needs": [], "plain": "abort", "cause": "crash", "culprits": [1], "says": ["SIGBUS|bus error|signal 7"], "fix": ["cache.py", "if self.tokens is None:", "if self.tokens is None or len(self.tokens) != n_tokens:"]}
"""The token cache is rewritten for each shard but mapped only once. Rank 1's second shard is shorter,
so it reads past the end of the file and dies of a bus error."""

import jax
import jax.numpy as jnp
import numpy as np
from cache import TokenCache
from jax.sharding import Mesh, NamedSharding, PartitionSpec

SHARD_TOKENS = [(65536, 65536, 65536), (65536, 512, 65536)]


@jax.jit
def count_tokens(batch):
    return jax.nn.one_hot(batch, 16, dtype=jnp.int32).sum(0)


def main():
    host = jax.process_index()
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), PartitionSpec("data"))
    cache = TokenCache(f"tokens_{host}.bin", seed=host)
    for sizes in SHARD_TOKENS:
        cache.stage(sizes[host])
        for _ in range(3):
            window = cache.sample(32)  # HERE
            print(np.asarray(count_tokens(jax.make_array_from_process_local_data(sharding, window))))


if __name__ == "__main__":
    main()
