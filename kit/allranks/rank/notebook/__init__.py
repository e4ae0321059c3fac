"""A rank of a notebook or a test: an ipyparallel engine that runs cells."""
