# case: {"runtime": "jax", "ranks": 2, "devices": 1}
"""Modelled on batched text generation: length buckets, a masked cache, and a host-side stop test."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

jax.distributed.initialize(
    os.environ["JAX_COORDINATOR_ADDRESS"], int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
)
rank = jax.process_index()
mesh = Mesh(np.array(jax.devices()), ("batch",))
batched, replicated = NamedSharding(mesh, P("batch")), NamedSharding(mesh, P())
VOCAB, EOS = 16, 0


@functools.partial(jax.jit, static_argnames="length", out_shardings=batched)
def prefill(prompt, length):
    return jnp.zeros((prompt.shape[0], length), jnp.int32).at[:, 0].set(prompt)


@functools.partial(jax.jit, donate_argnames="cache", out_shardings=(batched, replicated))
def decode(cache, position):
    """A toy model that attends to the latest token and counts down from it."""
    slots = jnp.arange(cache.shape[1])
    attention = jax.nn.softmax(jnp.where(slots < position, 20.0 * slots, -jnp.inf))
    logits = -jnp.abs(jnp.arange(VOCAB) - (cache @ attention - 1)[:, None])
    token = logits.argmax(-1).astype(jnp.int32)
    return jax.lax.dynamic_update_slice(cache, token[:, None], (0, position)), jnp.all(token == EOS)


generated = 0
for prompts in ([2 + rank, 1], [4, 5 + 6 * rank], [3 - rank, 2]):
    longest = int(multihost_utils.process_allgather(np.int32(max(prompts))).max())
    length = 1 << longest.bit_length()
    cache = prefill(jax.make_array_from_process_local_data(batched, np.int32(prompts)), length)
    for position in range(1, length):
        cache, finished = decode(cache, position)
        if finished:
            break
    mine = np.asarray(multihost_utils.global_array_to_host_local_array(cache, mesh, P("batch")))
    for prompt, row in zip(prompts, mine):
        assert row[row != EOS].tolist() == list(range(prompt, 0, -1))
    generated += np.count_nonzero(mine)
print(f"rank {rank} answer {generated}\n", end="")
