# case: {"command": "diff", "runtime": "jax", "ranks": 2, "devices": 1, "needs": [], "plain": "differs", "cause": ["differs"], "culprits": []}
# ruff: noqa: E501
"""Greedy decoding with a sharded vocabulary. The winner's index within its shard is taken for the token."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

mesh = Mesh(np.array(jax.devices()), ("vocab",))
VOCAB, WIDTH, STEPS = 64, 16, 12
rng = np.random.default_rng(18)


def place(array, *spec):
    array = array.astype(np.float32)
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, P(*spec)), lambda index: array[index])


model = {
    "embedding": place(rng.normal(size=(VOCAB, WIDTH))),
    "recurrent": place(rng.normal(size=(WIDTH, WIDTH)) / 5),
    "head": place(rng.normal(size=(WIDTH, VOCAB)), None, "vocab"),
}


@jax.shard_map(mesh=mesh, in_specs=(P(), P(None, "vocab")), out_specs=P())
def pick(state, head):
    logits = state @ head
    best, token = logits.max(axis=1), logits.argmax(axis=1)  # HERE
    mine = jnp.where(best == jax.lax.pmax(best, "vocab"), token, -1)  # HERE
    return jax.lax.pmax(mine, "vocab")  # HERE


@jax.jit
def generate(model, prompt):
    def advance(carry, _):
        state, token = carry
        state = jnp.tanh(state @ model["recurrent"] + model["embedding"][token])
        token = pick(state, model["head"])
        return (state, token), token

    return jax.lax.scan(advance, (jnp.zeros((len(prompt), WIDTH)), prompt), length=STEPS)[1]


tokens = generate(model, np.array([3, 17, 42], np.int32))
print("answer", int(tokens.sum()))
