"""The private names of JAX that allranks uses, and the differences between JAX's versions.

Only `compiler` and `jaxprs` import JAX at once. The others import JAX and NumPy inside their functions: a recorded
script must be free to configure them first, and the coordinator's process needs only jaxlib.
"""
