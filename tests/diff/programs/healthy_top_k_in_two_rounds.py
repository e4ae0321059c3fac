# case: {"command": "diff", "runtime": "jax", "ranks": 2, "devices": 1, "needs": [], "plain": "ok", "cause": ["none"], "culprits": []}
# ruff: noqa: E501
"""Each shard proposes its best candidates and a second launch merges them. There are more proposals, and one result."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

mesh = Mesh(np.array(jax.devices()), ("index",))
DOCUMENTS, WIDTH, K = 512, 16, 5
rng = np.random.default_rng(42)
vectors = rng.normal(size=(DOCUMENTS, WIDTH)).astype(np.float32)
vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
database = jax.make_array_from_callback(vectors.shape, NamedSharding(mesh, P("index")), lambda index: vectors[index])


@jax.jit
@jax.shard_map(mesh=mesh, in_specs=(P(), P("index")), out_specs=P(None, "index"))
def propose(queries, database):
    scores, rows = jax.lax.top_k(queries @ database.T, K)
    return scores, rows + jax.lax.axis_index("index") * len(database)


def merge(scores, rows):
    negated, rows = jax.lax.sort((-scores, rows), dimension=1, num_keys=2)
    return -negated[:, :K], rows[:, :K]


merge = jax.jit(merge, out_shardings=NamedSharding(mesh, P()))
reciprocal_ranks, similarity = [], 0.0
for _ in range(5):
    wanted = rng.integers(DOCUMENTS, size=12)
    queries = (vectors[wanted] + 0.25 * rng.normal(size=(12, WIDTH))).astype(np.float32)
    scores, rows = jax.device_get(merge(*propose(queries, database)))
    reciprocal_ranks.extend(((rows == wanted[:, None]) / np.arange(1, K + 1)).sum(axis=1))
    similarity += scores.mean()
print("answer", np.mean(reciprocal_ranks), similarity)
