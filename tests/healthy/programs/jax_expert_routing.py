# case: {"runtime": "jax", "ranks": 2, "devices": 2}
"""Modelled on a mixture-of-experts layer: all_to_all dispatch and a debug callback for load counts."""

import os

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

jax.distributed.initialize(
    os.environ["JAX_COORDINATOR_ADDRESS"], int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
)
experts = jax.device_count()
mesh = Mesh(np.array(jax.devices()), ("expert",))
sharding = NamedSharding(mesh, P("expert"))
rng = np.random.default_rng(5)
tokens = rng.normal(size=(6 * experts, 4)).astype(np.float32)
kernels = rng.normal(size=(experts, 4, 4)).astype(np.float32)
loads = []


def layer(x, kernel):
    gate = jax.nn.one_hot(x.argmax(-1), experts)
    jax.debug.callback(lambda load: loads.append(int(np.sum(load))), gate.sum(0))
    dispatched = lax.all_to_all(jnp.einsum("te,td->etd", gate, x), "expert", 0, 0)
    returned = lax.all_to_all(jnp.tanh(dispatched @ kernel[0]), "expert", 0, 0)
    return jnp.einsum("te,etd->td", gate, returned)


moe = jax.jit(jax.shard_map(layer, mesh=mesh, in_specs=P("expert"), out_specs=P("expert")))
x, kernel = jax.device_put((tokens, kernels), sharding)
out = moe(x, kernel)
full = np.asarray(jax.jit(lambda a: a, out_shardings=NamedSharding(mesh, P()))(out))
jax.effects_barrier()
expected = np.tanh(np.einsum("td,tde->te", tokens, kernels[tokens.argmax(-1)]))
np.testing.assert_allclose(full, expected, atol=1e-5)
assert loads == [6] * jax.local_device_count()
print(f"rank {jax.process_index()} answer {np.abs(full).sum():.4g}\n", end="")
