"""Read and rewrite the text of compiled programs. Nothing here imports JAX."""
