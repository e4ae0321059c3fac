# case: {"command": "diff", "runtime": "jax", "ranks": 2, "devices": 1, "needs": [], "plain": "differs", "cause": ["differs"], "culprits": []}
# ruff: noqa: E501
"""Imaginary-time evolution. A branch taken every 25th step normalises each slab by itself, as if all weighed alike."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

mesh = Mesh(np.array(jax.devices()), ("x",))
POINTS, DX, DT = 64, 0.2, 0.005
grid = (np.arange(POINTS) - POINTS / 2 + 0.5) * DX
up = [(i, (i + 1) % mesh.size) for i in range(mesh.size)]
down = [(j, i) for i, j in up]


def field(values):
    values = values.astype(np.float32)
    return jax.make_array_from_callback(values.shape, NamedSharding(mesh, P("x")), lambda index: values[index])


def hamiltonian(psi, potential):
    padded = jnp.concatenate([jax.lax.ppermute(psi[-1:], "x", up), psi, jax.lax.ppermute(psi[:1], "x", down)])
    return -0.5 * (padded[2:] - 2 * psi + padded[:-2]) / DX**2 + (potential + psi**2) * psi


def renormalise(psi):
    norm = jnp.mean(psi**2) * POINTS * DX  # HERE
    return psi / jnp.sqrt(norm)  # HERE


@jax.jit
@jax.shard_map(mesh=mesh, in_specs=(P("x"), P("x"), P()), out_specs=(P("x"), P()))
def evolve(psi, potential, first):
    def step(i, psi):
        psi = psi - DT * hamiltonian(psi, potential)
        return jax.lax.cond((first + i) % 25 == 24, renormalise, lambda psi: psi, psi)  # HERE

    psi = jax.lax.fori_loop(0, 10, step, psi)
    return psi, jax.lax.psum(psi @ hamiltonian(psi, potential), "x") / jax.lax.psum(psi @ psi, "x")


psi, potential = field(0.6 * np.exp(-(grid**2) / 4)), field(0.5 * (grid - 0.2) ** 2)
for first in range(0, 80, 10):
    psi, chemical_potential = evolve(psi, potential, first)
print("answer", float(chemical_potential))
