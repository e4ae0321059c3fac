# case: {"runtime": "jax", "ranks": 3, "devices": 1, "needs": ["equinox"], "plain": "ok", "cause": "none", "culprits": [], "timeout": 4}
"""Hosts have streams of unequal length behind slow prefetch threads, and the run lasts about 13 s.
A host that has run dry feeds masked batches, and all stop on the global count of real rows."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from stream import Prefetcher


@eqx.filter_jit
def update(model, x, mask):
    def loss_fn(model):
        errors = (jax.vmap(model)(x) - x.sum(1)) ** 2
        return (errors * mask).sum() / jnp.maximum(mask.sum(), 1)

    grads = eqx.filter_grad(loss_fn)(model)
    return eqx.apply_updates(model, jax.tree.map(lambda g: -0.2 * g, grads)), mask.sum()


def main():
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), PartitionSpec("data"))
    model = eqx.nn.Linear(2, "scalar", key=jax.random.key(0))
    seen = 0
    for local in Prefetcher(seed=jax.process_index(), batches=(6, 26, 15)[jax.process_index()]):
        x, mask = (jax.make_array_from_process_local_data(sharding, part) for part in local)
        model, real_rows = update(model, x, mask)
        if int(real_rows) == 0:
            break
        seen += int(real_rows)
    assert seen == 47 * 8 and np.allclose(model.weight, 1, atol=0.05)


if __name__ == "__main__":
    main()
