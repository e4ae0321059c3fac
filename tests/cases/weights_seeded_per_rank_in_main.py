# case: {"runtime": "jax", "ranks": 3, "devices": 1, "needs": [], "plain": "wrong result", "cause": "values", "culprits": [], "says": ["kernel"], "advice": "the same seed", "fixes": [["initial(rank)", "initial(0)"]]}
"""The weights are seeded by rank, and live only in a function's locals, as in most scripts."""
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

rank = jax.process_index()
mesh = Mesh(np.array(jax.devices()), ("data",))
rows, everywhere = NamedSharding(mesh, P("data")), NamedSharding(mesh, P())


@jax.jit
def train(params, x):
    return jax.tree.map(lambda w, g: w - g / 8, params, jax.grad(lambda p: jnp.mean(x @ p["kernel"]))(params))


def initial(seed):
    return np.random.default_rng(seed).normal(size=4).astype(np.float32)


def main():
    params = {"kernel": jax.make_array_from_process_local_data(everywhere, initial(rank))}  # HERE
    x = jax.make_array_from_process_local_data(rows, np.ones((2, 4), np.float32))
    for _ in range(4):
        params = train(params, x)  # HERE
    return np.asarray(params["kernel"])


result, expected = main(), initial(0) - 0.5
