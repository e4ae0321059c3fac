# case: {"command": "diff", "runtime": "jax", "ranks": 2, "devices": 1, "needs": [], "plain": "differs", "cause": ["differs"], "culprits": []}
# ruff: noqa: E501
"""Under check_vma the gradient of a replicated weight is summed for us. The pmean after it then changes nothing."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

mesh = Mesh(np.array(jax.devices()), ("trajectories",))
rng = np.random.default_rng(23)
start = rng.normal(size=(32, 4)).astype(np.float32)


@jax.custom_jvp
def softplus(x):
    return jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x)))


@softplus.defjvp
def softplus_jvp(primals, tangents):
    return softplus(primals[0]), jax.nn.sigmoid(primals[0]) * tangents[0]


def misfit(params, initial, final):
    @jax.checkpoint
    def euler(y, _):
        return y + 0.1 * softplus(y @ params["in"]) @ params["out"], None  # HERE

    return jnp.mean((jax.lax.scan(euler, initial, length=8)[0] - final) ** 2)


@jax.jit
@jax.shard_map(mesh=mesh, in_specs=(P(), P("trajectories"), P("trajectories")), out_specs=P())
def fit(params, initial, final):
    loss, grads = jax.value_and_grad(misfit)(params, initial, final)  # HERE
    grads = jax.lax.pmean(grads, "trajectories")  # HERE
    return jax.tree.map(lambda p, g: p - 0.03 * g, params, grads), jax.lax.pmean(loss, "trajectories")


def spread(array):
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, P("trajectories")), lambda i: array[i])


params = {"in": rng.normal(size=(4, 16)).astype(np.float32) / 2, "out": rng.normal(size=(16, 4)).astype(np.float32) / 8}
initial, final = spread(start), spread(0.5 * start[:, ::-1])
for _ in range(6):
    params, loss = fit(params, initial, final)
print("answer", float(loss))
