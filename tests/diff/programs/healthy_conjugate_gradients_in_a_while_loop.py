# case: {"command": "diff", "runtime": "jax", "ranks": 2, "devices": 1, "needs": [], "plain": "ok", "cause": ["none"], "culprits": []}
# ruff: noqa: E501
"""Implicit diffusion, solved to the limit of float32. The last residuals are noise, and the counts need not agree."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

mesh = Mesh(np.array(jax.devices()), ("y",))
N, STIFFNESS = 32, 20.0
forward = [(i, (i + 1) % mesh.size) for i in range(mesh.size)]
backward = [(j, i) for i, j in forward]


def operator(u):
    tall = jnp.concatenate([jax.lax.ppermute(u[-1:], "y", forward), u, jax.lax.ppermute(u[:1], "y", backward)])
    return u - STIFFNESS * (tall[2:] + tall[:-2] + jnp.roll(u, 1, axis=1) + jnp.roll(u, -1, axis=1) - 4 * u)


def dot(a, b):
    return jax.lax.psum(jnp.vdot(a, b), "y")


@jax.jit
@jax.shard_map(mesh=mesh, in_specs=P("y"), out_specs=(P("y"), P(), P()))
def solve(b):
    scale = dot(b, b)

    def iterate(state):
        u, r, p, rr, count = state
        image = operator(p)
        alpha = rr / dot(p, image)
        u, r = u + alpha * p, r - alpha * image
        new = dot(r, r)
        return u, r, r + new / rr * p, new, count + 1

    def unfinished(state):
        return (state[3] > 1e-13 * scale) & (state[4] < 300)

    u, _, _, _, count = jax.lax.while_loop(unfinished, iterate, (jnp.zeros_like(b), b, b, scale, 0))
    true_residual = b - operator(u)
    return u, jnp.sqrt(dot(true_residual, true_residual) / scale), count


heat = np.random.default_rng(33).exponential(size=(N, N)).astype(np.float32)
u = jax.make_array_from_callback(heat.shape, NamedSharding(mesh, P("y")), lambda index: heat[index])
for _ in range(3):
    u, residual, count = solve(u)
    print("iterations", int(count), "residual", float(residual))
print("answer", float(u.max()))
