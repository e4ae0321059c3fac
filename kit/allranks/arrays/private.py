"""The private names of JAX that reading arrays depends on. The probes keep theirs in `rank.probes.jax.private`."""

# The attribute of an array of random keys that holds its numbers. `jax.random.key_data` may launch a program.
KEY_DATA = "_base_array"

# The module of the types in which JAX wraps a Python number or a NumPy array on its way into a launch.
LITERALS_MODULE = "jax._src.literals"
