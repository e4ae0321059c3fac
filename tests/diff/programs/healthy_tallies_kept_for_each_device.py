# case: {"command": "diff", "runtime": "jax", "ranks": 2, "devices": 1, "needs": [], "plain": "ok", "cause": ["none"], "culprits": []}
# ruff: noqa: E501
"""Monte Carlo transport. Each device keeps a tally of its own across launches, and they are added only at the end."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

mesh = Mesh(np.array(jax.devices()), ("photons",))
split = NamedSharding(mesh, P("photons"))
PHOTONS, BINS, ALBEDO = 512, 16, 0.8


def history(key):
    def scatter(state, draw):
        depth, direction, weight = state
        depth = depth - direction * jnp.log1p(-draw[0])
        weight = jnp.where(depth < 0, 0.0, weight)
        return (depth, 2 * draw[1] - 1, ALBEDO * weight), (depth, (1 - ALBEDO) * weight)

    return jax.lax.scan(scatter, (0.0, 1.0, 1.0), jax.random.uniform(key, (12, 2)))[1]


@partial(jax.jit, donate_argnums=0)
@jax.shard_map(mesh=mesh, in_specs=(P("photons"), P()), out_specs=P("photons"), check_vma=False)
def transport(tally, generation):
    mine = PHOTONS // mesh.size
    numbers = generation * PHOTONS + jax.lax.axis_index("photons") * mine + jnp.arange(mine)
    depth, deposit = jax.vmap(lambda number: history(jax.random.fold_in(jax.random.key(44), number)))(numbers)
    return tally.at[0, jnp.clip(2 * depth, 0, BINS - 1).astype(jnp.int32)].add(deposit)


@jax.jit
def mean_depth(tally):
    profile = tally.sum(axis=0)
    return profile @ (jnp.arange(BINS) + 0.5) / (2 * profile.sum())


tally = jax.jit(lambda: jnp.zeros((mesh.size, BINS)), out_shardings=split)()
for generation in range(8):
    tally = transport(tally, generation)
print("answer", float(mean_depth(tally)))
