# case: {"runtime": "jax", "ranks": 2, "devices": 1, "needs": [], "plain": "hang", "cause": "compile", "culprits": [1], "says": ["project|legendre"], "timeout": 4, "fix": ["spectral.py", "def legendre(", "@functools.cache\ndef legendre("]}
"""Quadrature weights are built at trace time by a recursion of exponential cost. Rank 1 refines its patch
to degree 60 and never finishes tracing its local projection, while rank 0 waits in the gather."""

import jax
import jax.numpy as jnp
from jax.experimental import multihost_utils
from spectral import project

DEGREES = [(4, 4), (6, 6), (6, 60)]  # for each refinement pass, the degree on each patch


def main():
    patch = jax.process_index()
    field = jnp.cos(jnp.linspace(-1, 1, 8) + patch)
    for degrees in DEGREES:
        tail = float(project(field, degree=degrees[patch]))  # HERE
        print("largest tail", abs(multihost_utils.process_allgather(tail)).max())


if __name__ == "__main__":
    main()
