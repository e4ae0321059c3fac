# case: {"command": "diff", "runtime": "jax", "ranks": 2, "devices": 1, "needs": [], "plain": "ok", "cause": ["none"], "culprits": []}
# ruff: noqa: E501
"""Keys travel round a ring under an online softmax in bfloat16. Running maxima and sums differ; the result does not."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

mesh = Mesh(np.array(jax.devices()), ("context",))
LENGTH, HEADS, DEPTH = 64, 2, 16
rng = np.random.default_rng(36)
ring = [(i, (i + 1) % mesh.size) for i in range(mesh.size)]


@jax.jit
@jax.shard_map(mesh=mesh, in_specs=P(None, "context"), out_specs=P(None, "context"), check_vma=False)
def ring_attention(q, k, v):
    me, block = jax.lax.axis_index("context"), q.shape[1]
    query_position = me * block + jnp.arange(block)

    def visit(hop, state):
        k, v, peak, mass, out = state
        key_position = (me - hop) % mesh.size * block + jnp.arange(block)
        scores = jnp.einsum("hqd,hkd->hqk", q, k, preferred_element_type=jnp.float32) / DEPTH**0.5
        scores = jnp.where(query_position[:, None] >= key_position, scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        mass = decay * mass + weights.sum(axis=-1, keepdims=True)
        out = decay * out + weights.astype(v.dtype) @ v
        k, v = jax.lax.ppermute((k, v), "context", ring)
        return k, v, new_peak, mass, out

    column = jnp.zeros((HEADS, block, 1))
    *_, mass, out = jax.lax.fori_loop(0, mesh.size, visit, (k, v, column - jnp.inf, column, jnp.zeros(q.shape)))
    return (out / mass).astype(q.dtype)


def activations():
    values = rng.normal(size=(HEADS, LENGTH, DEPTH)).astype(jnp.bfloat16)
    return jax.make_array_from_callback(values.shape, NamedSharding(mesh, P(None, "context")), lambda i: values[i])


x = activations()
for _ in range(4):
    x = x + ring_attention(x, activations(), activations())
print("answer", float(jnp.mean(x.astype(jnp.float32) ** 2)))
