# case: {"command": "diff", "runtime": "jax", "ranks": 2, "devices": 1, "needs": [], "plain": "ok", "cause": ["none"], "culprits": []}
# ruff: noqa: E501
"""A heat capacity from <E^2> - <E>^2 keeps few digits, and the mean of centred values is rounding and nothing else."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

mesh = Mesh(np.array(jax.devices()), ("walkers",))
walkers = NamedSharding(mesh, P("walkers"))
WALKERS, OFFSET = 4096, -60.0


@jax.jit
def langevin(x, step):
    noise = jax.random.normal(jax.random.fold_in(jax.random.key(32), step), x.shape)
    return jax.lax.with_sharding_constraint(x - 0.1 * x + 0.2**0.5 * noise, walkers)


@jax.jit
def measure(x):
    energy = OFFSET + 0.5 * jnp.sum(x**2, axis=1)
    centred = x - x.mean(axis=0)
    return {
        "capacity": jnp.mean(energy**2) - jnp.mean(energy) ** 2,
        "imbalance": jnp.sum(energy - energy.mean()),
        "drift": centred.sum(axis=0),
    }


x = jax.jit(lambda: jax.random.normal(jax.random.key(0), (WALKERS, 3)), out_shardings=walkers)()
capacities = []
for step in range(12):
    x = langevin(x, step)
    measured = jax.device_get(measure(x))
    assert abs(measured["imbalance"]) < 1 and np.abs(measured["drift"]).max() < 0.01
    capacities.append(measured["capacity"])
print("answer", np.mean(capacities))
