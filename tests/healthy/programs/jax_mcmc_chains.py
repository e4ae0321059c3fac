# case: {"runtime": "jax", "ranks": 2, "devices": 2}
"""Modelled on a Bayesian sampler: vmapped chains sharded over hosts, typed keys, and an R-hat check."""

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
chains = NamedSharding(Mesh(np.array(jax.devices()), ("chain",)), P("chain"))


def log_density(x):
    """A gamma(3) density. Proposals outside the support are always rejected."""
    return jnp.where(x > 0, 2 * jnp.log(x) - x, -jnp.inf)


def run_chain(key, start):
    def move(x, noise):
        proposal = x + 2.5 * noise[0]
        x = jnp.where(jnp.log(noise[1]) < log_density(proposal) - log_density(x), proposal, x)
        return x, x

    jump_key, accept_key = jax.random.split(key)
    noise = jax.random.normal(jump_key, (400,)), jax.random.uniform(accept_key, (400,))
    return jax.lax.scan(move, start, noise)[1][100:]


@jax.jit
def r_hat(draws):
    within = draws.var(axis=1, ddof=1).mean()
    return jnp.sqrt(1 + draws.mean(axis=1).var(ddof=1) / within)


keys = jax.jit(lambda: jax.random.split(jax.random.key(7), 8), out_shardings=chains)()
starts = jax.make_array_from_process_local_data(chains, np.full(4, 1.0 + 4 * rank, np.float32))
draws = jax.jit(jax.vmap(run_chain), out_shardings=chains)(keys, starts)
assert r_hat(draws) < 1.1
samples = multihost_utils.process_allgather(draws, tiled=True)
if rank == 0:
    np.savez_compressed("posterior.npz", samples=samples)
assert abs(samples.mean() - 3) < 0.4
print(f"rank {rank} answer {samples.mean():.4g}\n", end="")
