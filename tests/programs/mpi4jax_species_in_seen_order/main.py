# case: {"runtime": "mpi", "ranks": 3, "devices": 1, "needs": ["mpi4jax"], "plain": "wrong result", "cause": "order", "culprits": [2], "says": ["electron|ion\\b"], "fix": ["deposit.py", "list(dict.fromkeys(kinds))", "sorted(set(kinds))"]}
"""Species are listed in the order in which a rank first meets them, and rank 2 meets an ion first.
The grids have equal sizes, so its ion density is silently added to the others' electrons."""

import jax.numpy as jnp
from deposit import Depositor
from mpi4py import MPI

PARTICLES = [
    ["electron", "ion", "electron"],
    ["electron", "electron", "ion"],
    ["ion", "electron", "electron"],
]


def main():
    comm = MPI.COMM_WORLD
    kinds = PARTICLES[comm.rank]
    grids = {kind: jnp.full(8, kinds.count(kind) / 8) for kind in ("electron", "ion")}
    density = Depositor(comm, kinds).total(grids)  # HERE
    return float(density["electron"].sum())


if __name__ == "__main__":
    result, expected = main(), 6.0
    print("electrons:", result)
