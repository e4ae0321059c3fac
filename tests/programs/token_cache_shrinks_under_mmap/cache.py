import numpy as np


class TokenCache:
    def __init__(self, path, seed):
        self.path, self.tokens = path, None
        self.rng = np.random.default_rng(seed)

    def stage(self, n_tokens):
        self.rng.integers(16, size=n_tokens, dtype=np.int32).tofile(self.path)
        if self.tokens is None:
            self.tokens = np.memmap(self.path, dtype=np.int32, mode="r")

    def sample(self, count):
        where = self.rng.integers(len(self.tokens), size=count)
        return np.array(self.tokens[where])  # HERE
