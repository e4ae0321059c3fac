"""A rank of a notebook: an ipyparallel engine that runs cells."""
