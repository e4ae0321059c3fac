"""Run all generated programs on real ranks, and count the right verdicts: python -m tests.accuracy [PART ...]"""

import argparse
import os
import sys
import time

from tests import generated
from tests.invariance import check_that_only_the_structure_counts
from tests.ranks import Pool

PARTS = [
    *(
        f"{runtime}-{kind}{mode}"
        for runtime in ("jax", "mpi")
        for kind in ("healthy", "faulty")
        for mode in ("", "-no-guard")
    ),
    "matrix",
]


def wrong_verdicts(pool, programs, *, size, runtime, setup, guard):
    """Yields a description of each. The cluster is set up again only when a program has broken it."""
    ranks = None
    for name, program in programs:
        if ranks is None or ranks.session.trouble():
            ranks = pool.get(size, runtime, setup=setup)
        report = ranks.run(program.source, guard=guard, timeout=20)
        check_that_only_the_structure_counts(report)
        if fault := program.fault_in(report):
            yield f"{name}: {fault}\n{program.source}\n{report}"


def random_part(pool, part, seeds):
    runtime, kind, *mode = part.split("-")
    for size in sorted({generated.ranks_for(seed) for seed in seeds}):
        programs = [
            (f"seed {seed}", generated.random_program(seed, runtime, faulty=kind == "faulty", salt=part))
            for seed in seeds
            if generated.ranks_for(seed) == size
        ]
        setup = generated.SETUPS[runtime]
        yield from wrong_verdicts(pool, programs, size=size, runtime=runtime, setup=setup, guard=not mode)


def matrix_part(pool, entries):
    programs = [pair for name, faulty, twin in entries for pair in ((name, faulty), (f"twin of {name}", twin))]
    yield from wrong_verdicts(pool, programs, size=3, runtime="mpi", setup=generated.MATRIX_SETUP, guard=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"default: all of {', '.join(PARTS)}")
    parser.add_argument("--seeds", type=int, default=200)
    arguments = parser.parse_args()
    os.environ.update(JAX_PLATFORMS="cpu", MPI4JAX_NO_WARN_JAX_VERSION="1")
    pool, failed, entries = Pool(), False, list(generated.matrix())
    try:
        for part in arguments.parts or PARTS:
            began, total = time.monotonic(), 2 * len(entries) if part == "matrix" else arguments.seeds
            right = total
            for text in matrix_part(pool, entries) if part == "matrix" else random_part(pool, part, range(total)):
                print(text, end="\n\n", flush=True)
                right, failed = right - 1, True
            print(f"{part}: {right} of {total} right, in {time.monotonic() - began:.0f} s", flush=True)
    finally:
        pool.close()
    return failed


if __name__ == "__main__":
    sys.exit(main())
