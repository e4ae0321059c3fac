# case: {"command": "diff", "runtime": "jax", "ranks": 1, "devices": 4, "needs": [], "plain": "differs", "cause": ["differs"], "culprits": []}
# ruff: noqa: E501
"""Expert parallelism with top-2 routing. The outputs come back ordered (local expert, device), not the reverse."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

mesh = Mesh(np.array(jax.devices()), ("expert",))
EXPERTS, TOKENS, WIDTH = 8, 32, 12
rng = np.random.default_rng(15)
split = NamedSharding(mesh, P("expert"))
router = rng.normal(size=(WIDTH, EXPERTS)).astype(np.float32)
experts = jax.device_put((rng.normal(size=(EXPERTS, WIDTH, WIDTH)) / 3).astype(np.float32), split)


def mixture(router, experts, x):
    top, chosen = jax.lax.top_k(x @ router, 2)
    gates = jnp.einsum("tk,tke->te", jax.nn.softmax(top), jax.nn.one_hot(chosen, EXPERTS))
    outgoing = jnp.einsum("te,td->etd", (gates > 0).astype(x.dtype), x)
    incoming = jax.lax.all_to_all(outgoing, "expert", 0, 1, tiled=True)
    computed = jax.nn.gelu(jnp.einsum("etd,edf->etf", incoming, experts))
    computed = computed.reshape(len(experts), mesh.size, len(x), WIDTH)
    returned = jax.lax.all_to_all(computed, "expert", 1, 1, tiled=True)  # HERE
    returned = returned.reshape(EXPERTS, len(x), WIDTH)  # HERE
    return jnp.einsum("te,etd->td", gates, returned)  # HERE


@jax.jit
def forward(router, experts, x):
    layer = jax.shard_map(mixture, mesh=mesh, in_specs=(P(), P("expert"), P("expert")), out_specs=P("expert"))
    return jnp.mean((x + layer(router, experts, x)) ** 2)


total = 0.0
for _ in range(3):
    tokens = jax.device_put(rng.normal(size=(TOKENS, WIDTH)).astype(np.float32), split)
    total += float(forward(router, experts, tokens))
print("answer", total)
