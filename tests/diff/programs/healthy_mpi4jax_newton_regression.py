# case: {"command": "diff", "runtime": "mpi", "ranks": 2, "devices": 1, "needs": ["mpi4jax"], "plain": "ok", "cause": ["none"], "culprits": []}
# ruff: noqa: E501
"""Newton's method with mpi4jax in float32. The summed gradient falls to the level of rounding, where it is noise."""

import jax
import jax.numpy as jnp
import mpi4jax
import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
EVENTS, RIDGE = 601, 0.1
rng = np.random.default_rng(49)
features = rng.normal(size=(EVENTS, 5)).astype(np.float32)
signal = (rng.random(EVENTS) < 1 / (1 + np.exp(-features @ [1.0, -2.0, 0.5, 0.0, 1.5]))).astype(np.float32)
x, y = jnp.asarray(features[comm.rank :: comm.size]), jnp.asarray(signal[comm.rank :: comm.size])


def total(partial):
    return mpi4jax.allreduce(partial, op=MPI.SUM, comm=comm)


def local_loss(w, x, y):
    logits = x @ w
    return jnp.sum(jax.nn.softplus(logits) - y * logits) + 0.5 * RIDGE * (w @ w) / comm.size


@jax.jit
def newton(w, x, y):
    loss, gradient = jax.value_and_grad(local_loss)(w, x, y)
    loss, gradient = total(loss), total(gradient)
    hessian = total(jax.hessian(local_loss)(w, x, y))
    return w - jnp.linalg.solve(hessian, gradient), loss / EVENTS


w = jnp.zeros(5)
for _ in range(10):
    w, loss = newton(w, x, y)
print("answer", float(loss))
