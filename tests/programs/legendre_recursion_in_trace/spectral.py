import functools

import jax
import jax.numpy as jnp
import numpy as np


def legendre(n, x):  # HERE
    if n < 2:  # HERE
        return x**n  # HERE
    return ((2 * n - 1) * x * legendre(n - 1, x) - (n - 1) * legendre(n - 2, x)) / n  # HERE


@functools.partial(jax.jit, static_argnames="degree")
def project(field, degree):
    nodes, weights = np.polynomial.legendre.leggauss(field.size)
    mode = [legendre(degree, x) for x in nodes.tolist()]  # HERE
    return (degree + 0.5) * jnp.dot(field, weights * mode)
