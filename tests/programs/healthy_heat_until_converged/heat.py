import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P


def make_relaxer(mesh):
    forward = [(i, (i + 1) % mesh.size) for i in range(mesh.size)]
    backward = [(j, i) for i, j in forward]

    def sweep(carry):
        u, _ = carry
        padded = jnp.concatenate([lax.ppermute(u[-1:], "x", forward), u, lax.ppermute(u[:1], "x", backward)])
        change = 0.4 * jnp.diff(padded, 2)
        return u + change, lax.pmax(jnp.abs(change).max(), "x")

    def relax(u, tolerance):
        return lax.while_loop(lambda carry: carry[1] > tolerance, sweep, (u, jnp.float32(1e9)))[0]

    return jax.jit(jax.shard_map(relax, mesh=mesh, in_specs=(P("x"), P()), out_specs=P("x")))
