"""Read a trace that is too large to read whole. `steps` says in which order, and why."""
