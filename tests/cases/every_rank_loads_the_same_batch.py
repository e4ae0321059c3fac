# case: {"runtime": "jax", "ranks": 3, "devices": 1, "needs": [], "plain": "wrong result", "cause": "none", "culprits": [], "says": ["identical|same data|same batch"]}
"""The loader was never told the process index, so every host feeds the same records. The global
batch is three copies of one third of the data, and nothing fails."""
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

rows = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), P("data"))
dataset = np.random.default_rng(5).uniform(size=(36, 8)).astype(np.float32)
mean = jax.jit(jnp.mean)


def loader(shard=0, shards=3):
    return np.split(dataset[shard::shards], 3)


means = []
for local in loader():  # HERE
    batch = jax.make_array_from_process_local_data(rows, local)  # HERE
    means.append(float(mean(batch)))  # HERE
result, expected = np.mean(means), dataset.mean()
