# case: {"command": "diff", "runtime": "jax", "ranks": 2, "devices": 2, "needs": [], "plain": "ok", "cause": ["none"], "culprits": []}
# ruff: noqa: E501
"""A cross-entropy with its own backward rule, on a 2-D mesh. Each shard's maxima and sums are partial by design."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

devices = np.array(jax.devices())
mesh = Mesh(devices.reshape(min(2, devices.size), -1), ("vocab", "data"))
VOCAB, WIDTH, BATCH = 96, 16, 24
rng = np.random.default_rng(38)


def entropy_forward(logits, labels):
    local_peak = logits.max(axis=1)
    local_mass = jnp.exp(logits - local_peak[:, None]).sum(axis=1)
    peak = jax.lax.pmax(local_peak, "vocab")
    log_z = peak + jnp.log(jax.lax.psum(local_mass * jnp.exp(local_peak - peak), "vocab"))
    hot = jax.nn.one_hot(labels - jax.lax.axis_index("vocab") * logits.shape[1], logits.shape[1])
    return log_z - jax.lax.psum(jnp.sum(hot * logits, axis=1), "vocab"), jnp.exp(logits - log_z[:, None]) - hot


@jax.custom_vjp
def cross_entropy(logits, labels):
    return entropy_forward(logits, labels)[0]


cross_entropy.defvjp(entropy_forward, lambda slope, cotangent: (slope * cotangent[:, None], None))
HEAD = P(None, "vocab")


@jax.jit
@jax.shard_map(mesh=mesh, in_specs=(HEAD, P("data"), P("data")), out_specs=(HEAD, P()), check_vma=False)
def train(head, hidden, labels):
    loss, grad = jax.value_and_grad(lambda head: cross_entropy(hidden @ head, labels).sum())(head)
    loss, grad = jax.lax.psum((loss, grad), "data")
    return head - 0.5 * grad / BATCH, loss / BATCH


def put(array, spec):
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, spec), lambda index: array[index])


table = rng.normal(size=(VOCAB, WIDTH)).astype(np.float32)
head = put(rng.normal(size=(WIDTH, VOCAB)).astype(np.float32), HEAD)
for _ in range(10):
    labels = rng.integers(VOCAB, size=BATCH, dtype=np.int32)
    head, loss = train(head, put(table[labels], P("data")), put(labels, P("data")))
print("answer", float(loss))
