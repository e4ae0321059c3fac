# case: {"runtime": "jax", "ranks": 3, "devices": 1, "needs": [], "plain": "hang", "cause": "mismatch", "culprits": [0], "says": ["\\b9\\b", "\\b8\\b"], "fix": ["evaluation.py", "np.array_split(examples, hosts)", "np.split(examples[: len(examples) // hosts * hosts], hosts)"]}
"""Twenty-five test examples are split over three hosts, so rank 0 scores nine and the others eight.
process_allgather needs the same shape everywhere."""

import jax
import numpy as np
from evaluation import Evaluator
from jax.experimental import multihost_utils


def main():
    rng = np.random.default_rng(0)
    weights = multihost_utils.broadcast_one_to_all(rng.normal(size=4).astype(np.float32))
    examples = rng.normal(size=(25, 4)).astype(np.float32)
    scores = Evaluator(weights)(examples)  # HERE
    if jax.process_index() == 0:
        print("positive rate", (scores > 0.5).mean())


if __name__ == "__main__":
    main()
