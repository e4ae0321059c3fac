"""A rank of `allranks run`: a plain Python process that runs one script."""
