"""A rank that is a plain Python process, as under `run` and `record`: how its program starts and ends."""
