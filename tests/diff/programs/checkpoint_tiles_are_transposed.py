# case: {"command": "diff", "runtime": "jax", "ranks": 2, "devices": 2, "needs": [], "plain": "differs", "cause": ["differs"], "culprits": []}
# ruff: noqa: E501
"""A loader for a 2-D mesh takes a device's row for its column, so two tiles of a square matrix change places."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

side = int(jax.device_count() ** 0.5)
mesh = Mesh(np.array(jax.devices()).reshape(side, side), ("fsdp", "tensor"))
rng = np.random.default_rng(22)
checkpoint = {name: (rng.normal(size=(24, 24)) / 4).astype(np.float32) for name in ("encoder", "decoder")}


def restore(saved):
    height, width = saved.shape[0] // side, saved.shape[1] // side
    tiles = []
    for number, device in enumerate(mesh.devices.flat):
        if device.process_index == jax.process_index():
            column, row = divmod(number, side)  # HERE
            tile = saved[row * height : (row + 1) * height, column * width : (column + 1) * width]
            tiles.append(jax.device_put(tile, device))
    sharding = NamedSharding(mesh, P("fsdp", "tensor"))
    return jax.make_array_from_single_device_arrays(saved.shape, sharding, tiles)  # HERE


@jax.jit
def reconstruction_error(params, x):
    code = jax.lax.with_sharding_constraint(jnp.tanh(x @ params["encoder"]), NamedSharding(mesh, P("fsdp", "tensor")))
    return jnp.mean((code @ params["decoder"] - x) ** 2)


def next_batch():
    x = rng.normal(size=(8, 24)).astype(np.float32)
    return jax.make_array_from_callback(x.shape, NamedSharding(mesh, P("fsdp")), lambda index: x[index])


params = {name: restore(saved) for name, saved in checkpoint.items()}
errors = []
for _ in range(4):
    errors.append(float(reconstruction_error(params, next_batch())))  # HERE
print("answer", np.mean(errors))
