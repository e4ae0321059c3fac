# case: {"command": "diff", "runtime": "jax", "ranks": 1, "devices": 4, "needs": [], "plain": "differs", "cause": ["differs"], "culprits": []}
# ruff: noqa: E501
"""pmap. Each device divides by its own count of real tokens, so the tokens of short sequences weigh more."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

DEVICES, BATCH, LENGTH, VOCAB = jax.local_device_count(), 8, 12, 16
rng = np.random.default_rng(20)
optimizer = optax.sgd(0.5, momentum=0.9)


def loss_fn(params, tokens, mask):
    logits = jnp.tanh(params["embed"][tokens[:, :-1]]) @ params["head"]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
    return jnp.sum(losses * mask) / jnp.sum(mask)  # HERE


@partial(jax.pmap, axis_name="batch")
def train_step(params, state, tokens, mask):
    loss, grads = jax.value_and_grad(loss_fn)(params, tokens, mask)
    loss, grads = jax.lax.pmean((loss, grads), "batch")  # HERE
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(params, updates), state, loss


def replicate(tree):
    return jax.tree.map(lambda leaf: np.stack([np.asarray(leaf, np.float32)] * DEVICES), tree)


def split(array):
    return array.reshape(DEVICES, -1, *array.shape[1:])


params = {"embed": rng.normal(size=(VOCAB, 8)), "head": rng.normal(size=(8, VOCAB)) / 3}
params, state = replicate(params), replicate(optimizer.init(params))
for _ in range(6):
    tokens = (rng.integers(1, 3, (BATCH, LENGTH + 1)).cumsum(axis=1) % VOCAB).astype(np.int32)
    mask = (np.arange(LENGTH) < rng.integers(2, LENGTH + 1, (BATCH, 1))).astype(np.float32)
    params, state, loss = train_step(params, state, split(tokens), split(mask))
print("answer", float(np.asarray(loss)[0]))
