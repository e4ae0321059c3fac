# case: {"command": "diff", "runtime": "jax", "ranks": 2, "devices": 2, "needs": [], "plain": "ok", "cause": ["none"], "culprits": []}
# ruff: noqa: E501
"""A fixed point with a custom_jvp, on a 2-D mesh with explicit axes. Loops run to convergence, and a cond clips."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

devices = np.array(jax.devices())
mesh = Mesh(devices.reshape(-1, min(2, devices.size)), ("data", "model"), axis_types=(AxisType.Explicit,) * 2)
rng = np.random.default_rng(43)


@jax.custom_jvp
def eccentric_anomaly(mean):
    def newton(state):
        anomaly, _ = state
        step = (anomaly - 0.6 * jnp.sin(anomaly) - mean) / (1 - 0.6 * jnp.cos(anomaly))
        return anomaly - step, jnp.abs(step).max()

    return jax.lax.while_loop(lambda state: state[1] > 1e-5, newton, (mean, jnp.float32(1)))[0]


@eccentric_anomaly.defjvp
def implicit_derivative(primals, tangents):
    anomaly = eccentric_anomaly(primals[0])
    return anomaly, tangents[0] / (1 - 0.6 * jnp.cos(anomaly))


def loss_fn(params, x):
    hidden = jnp.sin(eccentric_anomaly(x @ params["in"]))
    return jnp.mean((jnp.dot(hidden, params["out"], out_sharding=P("data", None)) - x) ** 2)


@jax.jit
def train(params, x):
    loss, grads = jax.value_and_grad(loss_fn)(params, x)
    norm = jnp.sqrt(sum(jnp.sum(g**2) for g in grads.values()))
    rate = jax.lax.cond(norm > 1.2, lambda: 0.24 / norm, lambda: jnp.float32(0.2))
    return jax.tree.map(lambda p, g: p - rate * g, params, grads), loss


def sample(shape, scale, *spec):
    values = (scale * rng.normal(size=shape)).astype(np.float32)
    return jax.make_array_from_callback(shape, NamedSharding(mesh, P(*spec)), lambda index: values[index])


params = {"in": sample((8, 16), 0.3, None, "model"), "out": sample((16, 8), 0.3, "model", None)}
with jax.set_mesh(mesh):
    for _ in range(10):
        params, loss = train(params, sample((16, 8), 1.0, "data", None))
print("answer", float(loss))
